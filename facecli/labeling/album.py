"""The state of a labeling session: an album's faces, its labels file, and the edits of that file."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from facecli.core.cache_keys import parse_digest
from facecli.core.embeddings import Embeddings
from facecli.core.errors import FacecliError
from facecli.core.identity import IdentitySpellings, is_same_identity, validate_identity_name
from facecli.core.labels import LabelRow, make_face_label
from facecli.core.records import IGNORE, NO, YES, Label, MediaItem
from facecli.io.labels_document import Cells, LabelsDocument
from facecli.labeling.edit_history import Edit, EditHistory, StaleRequestError
from facecli.labeling.label_table import UNLABELED, Changes, Entry, LabelTable
from facecli.recognition.user_labels import UserLabels


class Album:
    """Edits the labels of faces, which are addressed by their index: those of `embeddings`, then the drawn ones.

    The labels file is the only persistent state. Each edit reads and writes it under its lock, so no concurrent
    edit is lost.
    """

    def __init__(self, embeddings: Embeddings, document: LabelsDocument) -> None:
        self.embeddings = embeddings
        self.table = LabelTable(embeddings)
        self.history = EditHistory()
        self.path = document.path
        self.unmatched_rows: list[LabelRow] = []
        # By face index, the rows of this session that another program has reverted, each with its file layout:
        self.lost_entries: dict[int, list[tuple[Entry, object]]] = {}
        self._document = document
        self._rows: list[Cells] | None = None  # that `table` is valid for
        self._layout = document.layout
        self._user_labels: UserLabels | None = None
        self._lacks_digests = False
        self._reload_if_changed()
        IdentitySpellings().register(self.table.row_counts, document.path)

    @contextmanager
    def lock_labels(self) -> Iterator[None]:
        """Load the changes of other writers, and exclude them for the block. The lock is re-entrant."""
        with self._document.lock_and_refresh():
            self._reload_if_changed()
            yield

    def load_user_labels(self) -> UserLabels:
        """Return the current labels of the detected faces. The same object is returned until the file changes."""
        self._document.refresh()
        self._reload_if_changed()
        if self._user_labels is None:
            states = self.table.states.copy()
            for index in self.table.drawn_faces.items:
                states.pop(index, None)
            self._user_labels = UserLabels(len(self.embeddings), states)
        return self._user_labels

    def get_face_item(self, index: int) -> MediaItem:
        """Return the media file of the face at `index`, with only that face."""
        if index >= len(self.embeddings):
            return self.table.drawn_faces.items[index]
        embeddings = self.embeddings
        return MediaItem(embeddings.path[index], faces=embeddings.faces[index], cache_key=embeddings.cache_key[index])

    def label_faces(self, face_indices: Sequence[int], verdict: str, name: str) -> str:
        """Save a row with `verdict` and `name` for each of `face_indices`, and return the saved spelling of `name`.

        The new rows replace those that they override, so the file has no contradictory rows.
        """
        name = "" if verdict == IGNORE else validate_identity_name(name)
        selected_indices = set(face_indices)

        def is_overridden(old_label: Label) -> bool:
            if verdict == IGNORE:
                return old_label.verdict != NO
            return is_same_identity(old_label.name, name) or (verdict == YES and old_label.verdict != NO)

        with self.lock_labels():
            name = self.table.canonicalize_name(name)
            changes: Changes = {}
            replaced_cells: dict[int, Cells] = {}
            for row_id, (cells, row, indices) in self.table.get_entries(selected_indices).items():
                if row and selected_indices.issuperset(indices) and is_overridden(row.label):
                    earlier_cells = replaced_cells.get(indices[0], cells)
                    replaced_cells[indices[0]] = tuple(map(_merge_cell_texts, earlier_cells, cells, strict=True))
                    changes[row_id] = None
            for row_id, index in enumerate(sorted(selected_indices), self.table.next_row_id):
                item = self.get_face_item(index)
                label = make_face_label(item.detections, 0, name, verdict)
                row = LabelRow(item.path, parse_digest(item.cache_key), label)
                changes[row_id] = Entry(self._document.format_row(row, replaced_cells.get(index, ())), row, [index])
            self._save_edit(changes)
        return name

    def add_drawn_face(self, item: MediaItem, label: Label) -> str:
        """Save a row for `label`, whose box in `item` matches no face, and return the saved spelling of its name."""
        with self.lock_labels():
            name = self.table.canonicalize_name(validate_identity_name(label.name))
            row = LabelRow(item.path, parse_digest(item.cache_key), replace(label, name=name))
            indices = self.table.face_index.find_face_indices(row)
            indices = indices or self.table.drawn_faces.resolve_row(row, self.table.states)
            if any(index < len(self.embeddings) or index in self.table.states for index in indices):
                raise FacecliError("the box covers a face that already has one; name that face instead")
            self._save_edit({self.table.next_row_id: Entry(self._document.format_row(row), row, indices)})
        return name

    def remove_labels(self, face_indices: Iterable[int], verdicts: Sequence[str] = (YES, NO, IGNORE)) -> None:
        """Remove the rows of `face_indices` with one of `verdicts`. A row with user-defined values is only blanked."""
        with self.lock_labels():
            entries = self.table.get_entries(face_indices)
            self._save_edit(
                {
                    row_id: self._blank_entry(entry)
                    for row_id, entry in entries.items()
                    if entry.row and entry.row.label.verdict in verdicts
                }
            )

    def rename_identity(self, old_name: str, new_name: str) -> str:
        """Replace every spelling of `old_name`, and return the new spelling. An existing `new_name` is merged."""
        new_name = validate_identity_name(new_name)
        with self.lock_labels():
            if not is_same_identity(old_name, new_name):
                new_name = self.table.canonicalize_name(new_name)
            old_spellings = {name for name in self.table.row_counts if name and is_same_identity(name, old_name)}
            changes: Changes = {}
            for row_id, (cells, row, indices) in self.table.entries.items():
                if row and row.label.name in old_spellings:
                    new_row = replace(row, label=replace(row.label, name=new_name))
                    changes[row_id] = Entry(self._document.replace_cell(cells, "label", new_name), new_row, indices)
            self._save_edit(changes)
        return new_name

    def undo_edit(self, edit_id: int) -> None:
        """Revert the edit that created the revision `edit_id`. Raise `StaleRequestError` if that affects a later one.

        No edit is reverted after another program has written the file, which may have been to erase an identity.
        """
        with self.lock_labels():
            if edit_id < self.history.reload_revision:
                raise StaleRequestError(f"another program has changed {self.path} since")
            edit = self.history.edits.get(edit_id)
            if not edit or not edit.is_current(self.table):
                raise StaleRequestError("another tab has changed the labels of these faces since")
            self._save_changes(edit.old_entries, edit.old_states)
            del self.history.edits[edit_id]

    def restore_lost_entries(self) -> int:
        """Give each face in `lost_entries` its rows again, and return the number of those faces."""
        with self.lock_labels():
            changes: Changes = dict.fromkeys(self.table.get_entries(self.lost_entries))
            lost_rows = {entry.cells: (entry, layout) for rows in self.lost_entries.values() for entry, layout in rows}
            for row_id, (entry, layout) in enumerate(lost_rows.values(), self.table.next_row_id):
                if entry.row and layout != self._layout:
                    entry = entry._replace(cells=self._document.format_row(entry.row))
                changes[row_id] = entry
            face_count = len(self.lost_entries)
            self._save_edit(changes)
        return face_count

    def _blank_entry(self, entry: Entry) -> Entry | None:
        if not self._document.has_user_values(entry.cells):
            return None
        cells = self._document.replace_cell(entry.cells, "verdict", "")
        return Entry(self._document.replace_cell(cells, "label", ""), None, [])

    def _save_edit(self, changes: Changes) -> None:
        """Save `changes` as an edit that can be undone, and fill in the digests that any rows lack."""
        changes = {row_id: entry and self._fill_digest(entry) for row_id, entry in changes.items()}
        entries = self.table.entries
        filled_entries = {
            row_id: filled_entry
            for row_id, entry in (entries.items() if self._lacks_digests else ())
            if (filled_entry := self._fill_digest(entry)) is not entry
        }
        old_entries = {row_id: filled_entries.get(row_id) or entries.get(row_id) for row_id in changes}
        indices = {
            index for entry in (*old_entries.values(), *changes.values()) if entry for index in entry.face_indices
        }
        old_states = {index: self.table.get_state(index) for index in indices}
        self._save_changes({**filled_entries, **changes}, indices)
        self._lacks_digests = False
        new_states = {index: self.table.get_state(index) for index in indices}
        self.history.edits[self.history.revision] = Edit(old_entries, changes, old_states, new_states)

    def _fill_digest(self, entry: Entry) -> Entry:
        """Return `entry` with the digest of its face's media file, or unchanged if it has one or none is known."""
        if not entry.row or entry.row.digest or not entry.face_indices:
            return entry
        index = entry.face_indices[0]
        drawn_item = self.table.drawn_faces.items.get(index)
        digest = parse_digest(drawn_item.cache_key if drawn_item else self.embeddings.cache_key[index])
        if not digest or self._document.get_cell(entry.cells, "digest"):
            return entry
        cells = self._document.replace_cell(entry.cells, "digest", digest)
        return Entry(cells, LabelRow(entry.row.path, digest, entry.row.label), entry.face_indices)

    def _save_changes(self, changes: Changes, face_indices: Iterable[int]) -> None:
        self._document.save(self.table.list_cells(changes))
        self._rows = self._document.rows
        self.table.apply_changes(changes)
        self._record_change(face_indices)

    def _record_change(self, face_indices: Iterable[int]) -> None:
        self.history.record_change(face_indices, self.table.states)
        self._user_labels = None
        for index in face_indices:
            self.lost_entries.pop(index, None)

    def _reload_if_changed(self) -> None:
        if self._document.rows is self._rows:
            return
        old_states = self.table.states
        edited_indices = {index for edit in self.history.edits.values() for index in edit.old_states}
        old_entries = {index: self.table.get_entries([index]).values() for index in edited_indices}
        self.table.load_document(self._document)
        states = self.table.states
        indices = old_states.keys() | states.keys()
        self._record_change([i for i in indices if old_states.get(i, UNLABELED) != states.get(i, UNLABELED)])
        self.history.reload_revision = self.history.revision
        for index in self.history.find_reverted_faces(old_states, states):
            self.lost_entries[index] = [(entry, self._layout) for entry in old_entries[index]]
        self._rows = self._document.rows
        self._layout = self._document.layout
        self._lacks_digests = True
        self.unmatched_rows = [row for _, row, indices in self.table.entries.values() if row and not indices]


def _merge_cell_texts(first_text: str, second_text: str) -> str:
    """Join the distinct, non-empty texts with a space."""
    return " ".join(dict.fromkeys(filter(None, (first_text, second_text))))
