"""Identification of the faces in a command's inputs, by classifiers, a gallery and the user's labels."""

import logging
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path

from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.embeddings import Embeddings
from facecli.core.errors import FacecliError
from facecli.core.identity import IdentitySpellings
from facecli.core.labels import LabelRow
from facecli.core.records import YES
from facecli.io.embeddings import merge_embeddings
from facecli.io.labels_file import canonicalize_rows, read_labels
from facecli.io.spellings import canonicalize_embeddings
from facecli.pipeline.drawn_faces import append_drawn_faces, extract_drawn_faces
from facecli.pipeline.embedding_loader import EmbeddingLoader, are_embedding_files
from facecli.pipeline.label_resolution import list_external_media, report_unresolved_labels, resolve_user_labels
from facecli.pipeline.model_loading import load_classifier
from facecli.recognition.classifier import Classifier
from facecli.recognition.enrollment import Enrollment, prepare_enrollment
from facecli.recognition.identification import IdentificationResult, identify_probes
from facecli.recognition.user_labels import UserLabels

MAX_WARNINGS = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class IdentificationConfig:
    classifiers: Sequence[Path] = ()
    gallery: Sequence[Path] = ()  # directories with one subdirectory per identity, lists and embeddings files
    labels: Path | None = None
    weights: Sequence[float] | None = None  # of each classifier, then of the gallery with the labels
    far: float | None = None
    threshold: float | None = None  # a similarity; replaces `far`, score normalization and pseudo-labels
    min_quality: float | None = None
    adapt: bool = True  # whether high-confidence probes are added to the gallery as pseudo-labels


def identify_sources(
    sources: Sequence[Path], config: IdentificationConfig, loader: EmbeddingLoader
) -> tuple[Embeddings, IdentificationResult, set[str]]:
    """Return the faces in `sources`, their identification result, and the labels of all enrolled identities."""
    label_rows = read_labels(config.labels, loader.images) if config.labels else []
    classifiers = [load_classifier(path, config.far, loader.embedders, config.threshold) for path in config.classifiers]
    specs = [classifier.spec for classifier in classifiers]
    gallery = (
        loader.load_gallery(config.gallery, _select_gallery_spec(sources, config, specs, loader))
        if config.gallery
        else None
    )
    specs += [] if gallery is None else [gallery.spec]
    probes = loader.load_per_embedder(sources, specs) if specs else [loader.load(sources).drop_augmented()]
    drawn, label_rows = extract_drawn_faces(label_rows, probes[0])
    if specs or not drawn or any(row.label.verdict == YES for row in label_rows):
        result, enrolled = identify_faces(probes, classifiers, gallery, label_rows, config, loader)
    else:  # only drawn faces have names, so there is no embedding to enroll
        result, enrolled = IdentificationResult.make_unknown(len(probes[0])), set()
    spellings = IdentitySpellings(enrolled)
    drawn = canonicalize_embeddings(drawn, spellings, config.labels)
    embeddings = canonicalize_embeddings(probes[0], spellings, sources[0])
    return *append_drawn_faces(embeddings, result, drawn), enrolled | set(drawn.faces.label)


def identify_faces(
    probes: Sequence[Embeddings],
    classifiers: Sequence[Classifier],
    gallery: Embeddings | None,
    label_rows: Sequence[LabelRow],
    config: IdentificationConfig,
    loader: EmbeddingLoader,
) -> tuple[IdentificationResult, set[str]]:
    """Return the identification result of `probes`, and the labels of all enrolled identities.

    `probes` has the same faces for each of `classifiers`, and last for `gallery`. An identity is spelled as in the
    first source that has it: `classifiers`, then `gallery`, then `label_rows`.
    """
    spellings = IdentitySpellings()
    spellings.register((name for classifier in classifiers for name in classifier.names), "`classifier=`")
    if gallery is not None:
        gallery = canonicalize_embeddings(gallery, spellings, config.gallery[0])
    label_rows = canonicalize_rows(label_rows, spellings, config.labels)
    classifiers = [classifier.canonicalize_names(spellings) for classifier in classifiers]
    gallery_classifier, user_labels = enroll_identities(probes[-1], gallery, label_rows, config, loader)
    classifiers += [gallery_classifier] if gallery_classifier else []
    if not classifiers:
        raise FacecliError(f"{config.labels}: it names nobody in these photos, so there is nobody to look for")
    result = identify_probes(
        classifiers,
        [probe_set.faces for probe_set in (*probes, probes[-1])][: len(classifiers)],
        probes[-1].path,
        weights=config.weights and config.weights[: len(classifiers)],
        min_quality=config.min_quality,
        user_labels=user_labels,
        adapt=config.adapt,
    )
    return result, {name for classifier in classifiers for name in classifier.names}


def enroll_identities(
    probes: Embeddings,
    gallery: Embeddings | None,
    label_rows: Sequence[LabelRow],
    config: IdentificationConfig,
    loader: EmbeddingLoader,
) -> tuple[Classifier | None, UserLabels]:
    """Return the classifier of `gallery` and the confirmed faces, or None without both, and the labels of `probes`.

    `gallery` and `label_rows` must spell each identity alike.
    """
    user_labels = resolve_user_labels(label_rows, probes)
    confirmed = _collect_confirmed_faces(user_labels, probes, gallery, loader, config.labels)
    if gallery is not None:
        enrollment = _enroll_with_confirmed(gallery, confirmed, label_rows, config)
        return Classifier.of(enrollment, config.far, config.threshold), user_labels
    if confirmed:
        return Classifier.from_confirmed(confirmed.spec, confirmed.faces, config.far, config.threshold), user_labels
    return None, user_labels


def require_enrolled(names: Iterable[str], enrolled: Set[str]) -> set[str]:
    """Return `names` as they are spelled in `enrolled`. Raise FacecliError for a name that is not among them."""
    canonical_names = set(map(IdentitySpellings(enrolled).canonicalize, names))
    if missing := sorted(canonical_names - enrolled):
        listed_names = ", ".join(sorted(enrolled)[:20])
        raise FacecliError(f"{missing[0]}: nobody of that name is known; the names are {listed_names}")
    return canonical_names


def _select_gallery_spec(
    sources: Sequence[Path], config: IdentificationConfig, specs: Sequence[EmbedderSpec], loader: EmbeddingLoader
) -> EmbedderSpec | None:
    """Return the embedder for a gallery of photos: that of the classifiers, or of the stored probe embeddings."""
    if specs or not are_embedding_files(sources) or any(are_embedding_files([path]) for path in config.gallery):
        return next(iter(specs), None)
    return loader.load_stored(sources[:1]).spec


def _collect_confirmed_faces(
    user_labels: UserLabels, probes: Embeddings, gallery: Embeddings | None, loader: EmbeddingLoader, source: object
) -> Embeddings:
    """Return the confirmed faces in `probes`, in `gallery`, and in the other photos that the labels refer to."""
    others = []
    remaining = user_labels
    if gallery is not None:
        others.append((remaining := resolve_user_labels(remaining.external_rows, gallery), gallery))
    if items := list_external_media(remaining):
        embedded = replace(loader, runner=loader.runner.for_repeat_pass()).embed(items, probes.spec, "labelled")
        others.append((remaining := resolve_user_labels(remaining.external_rows, embedded), embedded))
    parts = [(user_labels, probes), *others]
    report_unresolved_labels(source, len(remaining.external_rows) + sum(labels.unmatched_count for labels, _ in parts))
    return merge_embeddings([labels.select_confirmed_faces(faces) for labels, faces in parts])


def _enroll_with_confirmed(
    gallery: Embeddings, confirmed: Embeddings, label_rows: Sequence[LabelRow], config: IdentificationConfig
) -> Enrollment:
    gallery = resolve_user_labels(label_rows, gallery).override_labels(gallery)
    merged = merge_embeddings([gallery, confirmed]) if confirmed else gallery
    return enroll_embeddings(merged, config.gallery[0], config.min_quality, confirmed)


def enroll_embeddings(
    embeddings: Embeddings, source: object, min_quality: float | None = None, confirmed: Embeddings | None = None
) -> Enrollment:
    """Select the faces to enroll, and log the paths of those that are excluded. `source` prefixes error messages."""
    if faceless_paths := [item.path for item in embeddings.faceless_items if item.label]:
        log.warning(
            "%d labeled photos have no detected face, such as %s; embed them with `expect_face=True`",
            len(faceless_paths),
            faceless_paths[0],
        )
    try:
        enrollment = prepare_enrollment(embeddings, min_quality, confirmed)
    except FacecliError as error:
        raise FacecliError(f"{source}: {error}") from error
    _log_excluded_faces(enrollment)
    return enrollment


def _log_excluded_faces(enrollment: Enrollment) -> None:
    if low_quality := enrollment.low_quality:
        log.warning("%d labeled faces are below the minimum quality, such as %s", len(low_quality), low_quality.path[0])
    usable_labels = {*enrollment.enrolled.faces.label, *(suspect.label for suspect in enrollment.suspects)}
    if missing_labels := sorted(set(low_quality.faces.label) - usable_labels):
        log.warning(
            "%s: not enrolled, because no face has the minimum quality", ", ".join(missing_labels[:MAX_WARNINGS])
        )
    for label, other_label in enrollment.duplicate_identities[:MAX_WARNINGS]:
        log.warning(
            "%s, %s: these labels may be duplicates of one identity; a face that matches both equally is unknown",
            label,
            other_label,
        )
    for suspect in enrollment.suspects[:MAX_WARNINGS]:
        reason = f"matches {suspect.nearest_label}" if suspect.nearest_label else "does not match their other faces"
        action = "; excluded" if suspect.is_excluded else ""
        log.warning("%s: may be mislabeled as %s: it %s%s", suspect.path, suspect.label, reason, action)
    if len(enrollment.suspects) > MAX_WARNINGS:
        log.warning("%d more photos may be mislabeled", len(enrollment.suspects) - MAX_WARNINGS)
