"""Erasure of one identity from embeddings files, classifiers and tables: a plan, and its execution as a transaction."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from facecli.core.cache_keys import parse_digest
from facecli.core.embeddings import Embeddings
from facecli.core.errors import FacecliError
from facecli.core.identity import get_identity_key
from facecli.core.labels import LabelRow
from facecli.core.records import YES, Array
from facecli.io.arrays import list_array_names
from facecli.io.embeddings import is_embeddings
from facecli.io.embeddings_filter import RowFilter, list_subgroups, write_filtered_copy
from facecli.io.faces_csv import LABEL_COLUMNS
from facecli.io.labels_document import LabelsDocument
from facecli.io.locking import lock_for_update
from facecli.io.model_file import H5_GROUP_NAME, write_model
from facecli.io.result_tables import is_unmodified, record_as_written
from facecli.io.results_csv import join_names, split_names
from facecli.io.tables import read_header
from facecli.io.transaction import FileVersion, FileWriter, commit_files, get_file_version
from facecli.labeling.erasure_evidence import Evidence, FaceSelection, is_named_in_path, match_identity, select_faces
from facecli.labeling.erasure_files import find_backups, find_caches, find_checkpoints, find_leftovers, list_aliases
from facecli.pipeline.embedding_loader import EmbeddingLoader, load_embeddings
from facecli.pipeline.label_resolution import FaceIndex
from facecli.pipeline.model_loading import load_classifier, serialize_classifier
from facecli.recognition.classifier import Classifier

EXPECTED_KIND = "embeddings, a classifier, or a table with a path column"
NOTHING_TO_REMOVE = "nothing to remove"
SCORE_COLUMNS = {"score", "portrait_score"}  # the labels of a table with one of them are predictions
CANDIDATE_COLUMNS = ("top5", "looks_like")  # they name identities that a face resembles


@dataclass(frozen=True)
class FilePlan:
    """The planned change to one file. With neither `writer` nor `is_deleted`, it is unchanged."""

    path: Path
    description: str
    writer: FileWriter | None = None
    is_deleted: bool = False

    @property
    def is_change(self) -> bool:
        return self.is_deleted or self.writer is not None


@dataclass(frozen=True)
class ErasurePlan:
    """The planned changes. Files with labels come last, so that a run after a kill still has their evidence."""

    files: list[FilePlan]
    versions: dict[Path, FileVersion]  # from before the files were read
    has_identity: bool  # if False, the only changes delete temporary files

    @property
    def changes(self) -> list[FilePlan]:
        return [file for file in self.files if file.is_change]

    def execute(self) -> None:
        """Make all changes or none."""
        unedited_results = [file.path for file in self.changes if file.writer and is_unmodified(file.path)]
        commit_files({file.path: file.writer for file in self.changes}, self.versions)
        for path in unedited_results:
            record_as_written(path)


@contextmanager
def lock_files(paths: Sequence[Path]) -> Iterator[None]:
    """Lock all `paths`, in sorted order so that two processes cannot deadlock. A run may still be creating one."""
    with ExitStack() as stack:
        for path in sorted({path.resolve() for path in paths}):
            stack.enter_context(lock_for_update(path))
        yield


def plan_erasure(name: str, files: Sequence[Path], labels_path: Path | None, loader: EmbeddingLoader) -> ErasurePlan:
    """Plan the erasure of `name` from `files`, `labels_path`, and the copies and caches beside them. Write nothing."""
    identity_key = get_identity_key(name)
    given_paths = [*files, labels_path] if labels_path else list(files)
    aliases = [alias for path in given_paths for alias in list_aliases(path)]
    paths = _deduplicate_paths([*(backup for alias in aliases for backup in find_backups(alias)), *given_paths])
    versions = {path: get_file_version(path) for path in paths}

    embeddings: dict[Path, Embeddings] = {}
    classifiers: dict[Path, Classifier] = {}
    result_tables: dict[Path, LabelsDocument] = {}
    label_tables: dict[Path, LabelsDocument] = {}
    plans = []
    for path in paths:
        if is_embeddings(path):
            embeddings[path] = load_embeddings([path], loader.images, loader.embedders)
        elif H5_GROUP_NAME in list_array_names(path):
            classifiers[path] = load_classifier(path, None, loader.embedders)
        elif path == labels_path:
            label_tables[path] = LabelsDocument(path, loader.images, columns=())
        elif set(columns := _read_columns(path)).isdisjoint(LABEL_COLUMNS):
            plans.append(FilePlan(path, f"{NOTHING_TO_REMOVE}: it has no label column"))
        else:
            tables = label_tables if path in given_paths and SCORE_COLUMNS.isdisjoint(columns) else result_tables
            tables[path] = LabelsDocument(path, loader.images, columns=())

    evidence = Evidence(embeddings, list(classifiers.values()), _parse_rows(label_tables), _parse_rows(result_tables))
    selections = select_faces(identity_key, evidence, loader)
    _require_reference_faces(name, evidence, selections)
    erased_faces = [(FaceIndex(embeddings[path]), selection.erased) for path, selection in selections.items()]
    for path in sorted(embeddings, key=lambda path: bool(selections[path].labeled.any())):
        plans.append(_plan_embeddings(path, identity_key, embeddings[path], selections[path]))
    for path, classifier in classifiers.items():
        plans.append(_plan_classifier(path, identity_key, classifier))
    for document in (*result_tables.values(), *label_tables.values()):
        plans.append(_plan_table(document, identity_key, erased_faces))
    has_identity = any(plan.is_change for plan in plans)
    deletions = _plan_deletions(aliases, find_leftovers, "temporary file of an interrupted run")
    if has_identity:
        deletions += _plan_deletions(aliases, find_caches, "cache, which the next run rebuilds")
        classifier_aliases = [alias for alias in aliases if any(map(alias.samefile, classifiers))]
        deletions += _plan_deletions(classifier_aliases, find_checkpoints, "training checkpoint")
    versions |= {plan.path: get_file_version(plan.path) for plan in deletions}
    return ErasurePlan([*deletions, *plans], versions, has_identity)


def _deduplicate_paths(paths: Sequence[Path]) -> list[Path]:
    """Return the last of each file's paths, in order. A missing file raises FileNotFoundError."""
    last_indices = {path.resolve(strict=True): index for index, path in enumerate(paths)}
    return [paths[index] for index in sorted(last_indices.values())]


def _read_columns(path: Path) -> list[str]:
    is_table = path.is_file() and path.suffix.lower() not in (".h5", ".npz")
    if is_table and (columns := read_header(path, EXPECTED_KIND, ["path"])):
        return columns
    raise FacecliError(f"{path}: expected {EXPECTED_KIND}; delete or regenerate a file of any other kind")


def _parse_rows(documents: Mapping[Path, LabelsDocument]) -> list[LabelRow]:
    return [row for document in documents.values() for cells in document.rows if (row := document.parse_row(cells))]


def _require_reference_faces(name: str, evidence: Evidence, selections: Mapping[Path, FaceSelection]) -> None:
    """Refuse to erase the labels of `name` while faces remain that could not be compared with theirs."""
    known_names = [
        *(row.label.name for row in (*evidence.confirmed_rows, *evidence.predicted_rows) if row.label.verdict == YES),
        *(known_name for classifier in evidence.classifiers for known_name in classifier.names),
    ]
    is_known = match_identity(known_names, get_identity_key(name)).any()
    is_known |= any(selection.labeled.any() for selection in selections.values())
    for path, selection in selections.items():
        if is_known and selection.unchecked_count:
            raise FacecliError(
                f"{path}: its {selection.unchecked_count} unlabeled faces cannot be compared with {name}, of whom no "
                "labeled face was found; give `labels=`, with `images=` if the photos have moved, or add the "
                "embeddings file that holds those photos; no file was changed"
            )


def _describe_counts(counts: Mapping[str, int]) -> list[str]:
    """Format each template in `counts` with its count, and omit those whose count is 0."""
    return [template.format(count) for template, count in counts.items() if count]


def _plan_embeddings(path: Path, identity_key: str, embeddings: Embeddings, selection: FaceSelection) -> FilePlan:
    erased_faceless = match_identity([item.label for item in embeddings.faceless_items], identity_key)
    changes = _describe_counts(
        {
            "remove {} faces with that label": selection.labeled.sum(),
            "remove {} unlabeled faces that are identified as that person": selection.matched.sum(),
            "remove {} photos with that label and no face": erased_faceless.sum(),
            "clear that label on {} faces of somebody else": selection.mislabeled.sum(),
        }
    )
    kept_paths = embeddings.path[~selection.erased]
    is_named = {photo_path: is_named_in_path(photo_path, identity_key) for photo_path in set(kept_paths)}
    notes = _describe_counts(
        {
            "keep {} similar faces that are not identified (label them to remove them)": selection.uncertain.sum(),
            "keep {} other faces in a directory of that name": sum(is_named[photo_path] for photo_path in kept_paths),
        }
    )
    if subgroups := list_subgroups(path):
        notes.append(f"keep the h5 groups of other programs, which were not searched: {', '.join(subgroups)}")
    description = "; ".join([*(changes or [NOTHING_TO_REMOVE]), *notes])
    if not changes:
        return FilePlan(path, description)
    # A cache key without its settings makes the next `embed` process the photo again, not reuse its other faces.
    changed_paths = set(embeddings.path[selection.erased])
    cache_keys = [
        parse_digest(cache_key) if photo_path in changed_paths else cache_key
        for photo_path, cache_key in zip(embeddings.path, embeddings.cache_key, strict=True)
    ]
    columns = {
        "stamp": np.array(cache_keys, object),
        "label": np.where(selection.mislabeled, "", embeddings.faces.label),
        "face": embeddings.faces.number,
    }
    row_filter = RowFilter(~selection.erased, ~erased_faceless, columns)
    return FilePlan(path, description, partial(write_filtered_copy, path, row_filter))


def _plan_classifier(path: Path, identity_key: str, classifier: Classifier) -> FilePlan:
    """Plan the removal of the identity's centroid, and of the network, which cannot unlearn one identity."""
    erased = match_identity(classifier.names, identity_key)
    if not erased.any():
        return FilePlan(path, NOTHING_TO_REMOVE)
    if erased.all():
        return FilePlan(path, "delete this classifier, which knows nobody else", is_deleted=True)
    gallery = classifier.gallery.rename_identities(np.where(erased, "", classifier.names))
    model = serialize_classifier(replace(classifier, gallery=gallery, network_weight=0.0), None)
    description = "remove that person's mean embedding, and the network that was trained on their faces"
    return FilePlan(path, description, partial(write_model, model=model))


def _plan_table(
    document: LabelsDocument, identity_key: str, erased_faces: Sequence[tuple[FaceIndex, Array]]
) -> FilePlan:
    """Plan the removal of the identity's rows. `erased_faces` has each embeddings file's index and erased mask."""
    kept_rows = []
    changed_paths = set()
    labeled_count = 0
    for cells in document.rows:
        row = document.parse_row(cells)
        if row and get_identity_key(row.label.name) == identity_key:
            labeled_count += 1
        elif not (row and _is_about_erased_face(row, erased_faces)):
            kept_rows.append(cells)
            continue
        changed_paths.add(document.get_cell(cells, "path"))
    mention_count = 0
    for index, cells in enumerate(kept_rows):
        for column in CANDIDATE_COLUMNS:
            candidates = split_names(document.get_cell(cells, column))
            other_candidates = [name for name in candidates if get_identity_key(name) != identity_key]
            if other_candidates != candidates:
                kept_rows[index] = document.replace_cell(kept_rows[index], column, join_names(other_candidates))
                mention_count += 1
        if document.get_cell(cells, "path") in changed_paths and (cache_key := document.get_cell(cells, "stamp")):
            kept_rows[index] = document.replace_cell(kept_rows[index], "stamp", parse_digest(cache_key))
    changes = _describe_counts(
        {
            "remove {} rows with that label": labeled_count,
            "remove {} other rows about the removed faces": len(document.rows) - len(kept_rows) - labeled_count,
            "remove that name from the candidates of {} other faces": mention_count,
        }
    )
    if not changes:
        return FilePlan(document.path, NOTHING_TO_REMOVE)
    return FilePlan(document.path, "; ".join(changes), partial(Path.write_bytes, data=document.serialize(kept_rows)))


def _is_about_erased_face(row: LabelRow, erased_faces: Sequence[tuple[FaceIndex, Array]]) -> bool:
    """Return whether `row` names an erased face, as a prediction or a superseded label does."""
    return row.label.verdict == YES and any(
        erased[index.find_face_indices(row)].any() for index, erased in erased_faces
    )


def _plan_deletions(paths: Sequence[Path], find_files: Callable[[Path], Iterable[Path]], kind: str) -> list[FilePlan]:
    """Plan the deletion of the files that `find_files` returns for each of `paths`. `kind` describes them."""
    files = _deduplicate_paths([file for path in paths for file in find_files(path)])
    return [FilePlan(file, f"delete this {kind}", is_deleted=True) for file in files]
