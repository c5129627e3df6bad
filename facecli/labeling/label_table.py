"""The rows of a labels file, resolved to faces. An edit updates only the faces that it changes."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from facecli.core.embeddings import Embeddings
from facecli.core.identity import IdentitySpellings
from facecli.core.labels import LabelRow, LabelState
from facecli.io.labels_document import Cells, LabelsDocument
from facecli.pipeline.drawn_faces import DrawnFaces
from facecli.pipeline.label_resolution import FaceIndex

UNLABELED = LabelState()


class Entry(NamedTuple):
    """One row of the file."""

    cells: Cells
    row: LabelRow | None  # None if it has no label
    face_indices: list[int]


type Changes = dict[int, Entry | None]  # by row ID; None deletes the row


class LabelTable:
    """The `entries` by row ID, and the `states` that they give to faces. The file's row order is that of the IDs."""

    def __init__(self, embeddings: Embeddings) -> None:
        self.face_index = FaceIndex(embeddings)
        self.drawn_faces = DrawnFaces(embeddings, self.face_index)
        self.entries: dict[int, Entry] = {}
        self.states: dict[int, LabelState] = {}  # by face index; a state is replaced, and never modified
        self.row_counts = Counter[str]()  # by spelling, in order of first occurrence
        self.next_row_id = 0
        self._row_ids: dict[int, list[int]] = {}  # by face index

    def get_state(self, face_index: int) -> LabelState:
        return self.states.get(face_index, UNLABELED)

    def get_entries(self, face_indices: Iterable[int]) -> dict[int, Entry]:
        """Return the entries about any of `face_indices`, in row order."""
        row_ids = {row_id for index in face_indices for row_id in self._row_ids.get(index, ())}
        return {row_id: self.entries[row_id] for row_id in sorted(row_ids)}

    def canonicalize_name(self, name: str) -> str:
        """Return the file's first spelling of `name`, or `name` if it is new."""
        return IdentitySpellings(self.row_counts).canonicalize(name)

    def load_document(self, document: LabelsDocument) -> None:
        """Replace all entries with the rows of `document`."""
        rows = list(map(document.parse_row, document.rows))
        matches = iter(self.face_index.resolve_rows(list(filter(None, rows))))
        drawn_indices: set[int] = set()
        changes: Changes = {}
        for row_id, (cells, row) in enumerate(zip(document.rows, rows, strict=True)):
            indices = next(matches) if row else []
            if row and not indices:
                indices = self.drawn_faces.resolve_row(row, drawn_indices)
                drawn_indices.update(indices)
            changes[row_id] = Entry(cells, row, indices)
        self.entries = {}
        self.states = {}
        self.row_counts = Counter()
        self._row_ids = {}
        self.apply_changes(changes)

    def list_cells(self, changes: Mapping[int, Entry | None]) -> list[Cells]:
        """Return the rows that the file has after `changes`."""
        entries = {**self.entries, **changes}
        return [entry.cells for row_id in sorted(entries) if (entry := entries[row_id])]

    def apply_changes(self, changes: Mapping[int, Entry | None]) -> None:
        old_spellings = IdentitySpellings(self.row_counts)
        changed_indices: set[int] = set()
        for row_id, entry in changes.items():
            if (old_entry := self.entries.pop(row_id, None)) and old_entry.row:
                self.row_counts[old_entry.row.label.name] -= 1
                changed_indices.update(old_entry.face_indices)
                for index in old_entry.face_indices:
                    self._row_ids[index].remove(row_id)
            if entry:
                self.entries[row_id] = entry
            if entry and entry.row:
                self.row_counts[entry.row.label.name] += 1
                changed_indices.update(entry.face_indices)
                for index in entry.face_indices:
                    self._row_ids.setdefault(index, []).append(row_id)
        self.next_row_id = max(self.next_row_id, max(changes, default=-1) + 1)
        self.row_counts = +self.row_counts
        spellings = IdentitySpellings(self.row_counts)
        canonical_names = {name: spellings.canonicalize(name) for name in self.row_counts}
        if any(old_spellings.canonicalize(name) != canonical for name, canonical in canonical_names.items()):
            changed_indices.update(self.states)
        for index in changed_indices:
            self._update_state(index, canonical_names)

    def _update_state(self, face_index: int, canonical_names: Mapping[str, str]) -> None:
        if not self._row_ids[face_index]:
            self.states.pop(face_index, None)
            return
        state = self.states[face_index] = LabelState()
        for row_id in sorted(self._row_ids[face_index]):
            if row := self.entries[row_id].row:
                name = canonical_names[row.label.name]
                state.apply_label(row.label if name == row.label.name else replace(row.label, name=name))
