"""The edits of a labeling session: what can be undone, what is stale, and what another program has reverted."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from facecli.core.errors import FacecliError
from facecli.core.labels import LabelState
from facecli.labeling.label_table import UNLABELED, Changes, LabelTable

type States = Mapping[int, LabelState]  # by face index


class StaleRequestError(FacecliError):
    """A request is based on labels that have changed since they were shown."""


@dataclass(frozen=True)
class Edit:
    """One saved edit. `old_entries` are the changes that revert it."""

    old_entries: Changes
    new_entries: Changes
    old_states: States
    new_states: States

    def is_current(self, table: LabelTable) -> bool:
        """Return whether the rows and faces of this edit are still as it left them."""
        return all(table.entries.get(row_id) is entry for row_id, entry in self.new_entries.items()) and all(
            table.get_state(index) == state for index, state in self.new_states.items()
        )


class EditHistory:
    """Each change of the labels, by this session or another program, increments `revision`."""

    def __init__(self) -> None:
        self.revision = 0
        self.edits: dict[int, Edit] = {}  # by the revision that each created, without those that were undone
        self.reload_revision = 0  # of the last change by another program
        self._face_revisions: dict[int, int] = {}  # of each face's last change
        self._identity_revisions: dict[str, int] = {}  # since which each identity has had a confirmed face

    def record_change(self, face_indices: Iterable[int], states: States) -> None:
        """Start a revision in which `face_indices` changed, and the labeled faces have `states`."""
        self.revision += 1
        self._face_revisions.update(dict.fromkeys(face_indices, self.revision))
        names = {state.name for state in states.values()}
        self._identity_revisions = {name: self._identity_revisions.get(name, self.revision) for name in names if name}

    def has_identity(self, name: str) -> bool:
        """Return whether a face is confirmed as `name`, which is in its canonical spelling."""
        return name in self._identity_revisions

    def require_unchanged_faces(self, face_indices: Iterable[int], revision: int) -> None:
        """Raise `StaleRequestError` if the labels of any of `face_indices` have changed after `revision`."""
        if any(self._face_revisions.get(index, 0) > revision for index in face_indices):
            raise StaleRequestError("the labels of these faces have changed since they were shown")

    def require_unchanged_identity(self, name: str, revision: int) -> None:
        """Raise `StaleRequestError` unless the identity `name` has existed without interruption since `revision`."""
        if self._identity_revisions.get(name, revision + 1) > revision:
            raise StaleRequestError(f"{name} has been renamed or removed")

    def find_reverted_faces(self, old_states: States, new_states: States) -> set[int]:
        """Return the faces that a reload from `old_states` to `new_states` put back to their state before an edit.

        An older version of the file lacks the last edit. If that survives, rows were deleted on purpose.
        """
        edits = list(self.edits.values())
        reverted_indices = {
            index
            for edit in edits
            for index, state in edit.old_states.items()
            if old_states.get(index, UNLABELED) != state == new_states.get(index, UNLABELED)
        }
        return reverted_indices if edits and not reverted_indices.isdisjoint(edits[-1].old_states) else set()
