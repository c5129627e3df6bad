"""The user's labels of a set of faces. They take precedence over every prediction."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from facecli.core.embeddings import Embeddings
from facecli.core.identity import IdentitySpellings, is_identity_name
from facecli.core.labels import LabelRow, LabelState, report_conflict
from facecli.core.records import Array


@dataclass(frozen=True)
class UserLabels:
    """The rows of a labels file, resolved to the indices of `face_count` faces."""

    face_count: int
    states: dict[int, LabelState] = field(default_factory=dict)  # by face index
    external_rows: list[LabelRow] = field(default_factory=list)  # rows whose media file is not among the inputs
    unmatched_count: int = 0  # the number of rows that match a media file, but none of its faces

    @cached_property
    def names(self) -> Array:
        """The confirmed name of each face, or "", shape (N,)."""
        names = np.empty(self.face_count, object)
        names.fill("")
        for index, state in self.states.items():
            names[index] = state.name if is_identity_name(state.name) else ""
        return names

    @property
    def is_ignored(self) -> Array:
        """Whether each face has the verdict `ignore`, shape (N,)."""
        return np.isin(np.arange(self.face_count), [index for index, state in self.states.items() if state.is_ignored])

    @property
    def rejected_names(self) -> dict[int, set[str]]:
        """The rejected names by face index."""
        return {index: state.rejected_names for index, state in self.states.items() if state.rejected_names}

    def select_confirmed_faces(self, embeddings: Embeddings) -> Embeddings:
        """Return the faces of `embeddings` that have a confirmed name, with that name as their label."""
        names = self.names
        return replace(embeddings, faces=embeddings.faces.replace_columns(label=names), faceless_items=[])[names != ""]

    def override_labels(self, embeddings: Embeddings) -> Embeddings:
        """Return `embeddings` with its labels overridden by the user's, in the spellings that it already uses."""
        labels = embeddings.faces.label.copy()
        spellings = IdentitySpellings([*labels, *(item.label for item in embeddings.faceless_items)])
        spellings.register(self.names, "`labels=`")
        for index, state in self.states.items():
            if state.name or state.is_ignored or state.is_rejected(labels[index]):
                report_conflict(embeddings.path[index], labels[index], state.name or "nobody")
                labels[index] = spellings.canonicalize(state.name)
        return replace(embeddings, faces=embeddings.faces.replace_columns(label=labels))
