"""Creation of an embedder file whose calibration, and optional whitening, are measured on the user's faces."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from facecli.core.embedder_spec import Calibration, EmbedderSpec
from facecli.core.identity import IdentitySpellings
from facecli.core.records import Faces
from facecli.embedding.lookup import DEFAULT_EMBEDDER, find_embedder, list_embedder_names
from facecli.embedding.whitening import Whitening
from facecli.io.embeddings import is_embeddings, read_embeddings
from facecli.io.model_file import write_model
from facecli.io.spellings import canonicalize_embeddings
from facecli.recognition.audit import audit_labels
from facecli.recognition.identity_matching import MIN_SCALE_IDENTITIES
from facecli.runtime.batch_runner import BatchRunner
from facecli.training.calibration import calibrate_embedder
from facecli.training.data.calibration_set import CalibrationSet
from facecli.training.data.face_sources import FaceSources

DEGRADED_STRIDE = 3  # of a cohort's faces, one in this many also counts in its degraded form
MAX_LOGGED_PAIRS = 10

log = logging.getLogger(__name__)


def write_calibrated_embedder(
    name: str | None,
    face_sources: FaceSources,
    cohort: Sequence[Path],
    far: float | None,
    runner: BatchRunner,
    output: Path,
) -> dict[str, Any]:
    """Calibrate the embedder `name`, write it to `output`, and return the metrics.

    Without a `name`, it is the registered embedder that made the stored embeddings, or else the default one.
    """
    stored = (
        read_embeddings(face_sources.sources, face_sources.images)
        if all(map(is_embeddings, face_sources.sources))
        else None
    )
    name = name or (stored.spec.name if stored and stored.spec.name in list_embedder_names() else DEFAULT_EMBEDDER)
    embedder = find_embedder(name)
    if cohort:  # whitening changes the embeddings, so the result is a new embedder with a new name
        cohort_set = CalibrationSet.from_sources(
            name, replace(face_sources, sources=cohort, labeled_only=False), runner
        )
        degraded = [] if cohort_set.degraded is None else [cohort_set.degraded[::DEGRADED_STRIDE]]
        embedder = replace(
            embedder, name=output.stem, whitening=Whitening.fit(np.vstack([cohort_set.clean, *degraded]))
        )
    if stored and stored.spec.matches(embedder.spec):
        faces = canonicalize_embeddings(stored.drop_augmented(), IdentitySpellings(), face_sources.sources[0]).faces
        calibration_set = CalibrationSet(faces.identity, faces.embedding)[faces.identity != ""]
    else:
        calibration_set = CalibrationSet.from_sources(name, face_sources, runner).apply_whitening(embedder.whitening)
    calibration_set, audit_metrics = _remove_label_noise(embedder.spec, calibration_set, face_sources.sources[0])
    calibration, metrics = calibrate_embedder(embedder.spec, calibration_set, far, face_sources.sources[0])
    provenance = embedder.provenance | {"calibrated_on": {key: metrics[key] for key in ("faces", "people", "far")}}
    write_model(output, replace(embedder, calibration=calibration, provenance=provenance).to_model())
    return metrics | audit_metrics


def _remove_label_noise(
    spec: EmbedderSpec, calibration_set: CalibrationSet, source: object
) -> tuple[CalibrationSet, dict[str, int]]:
    """Drop the mislabeled faces and merge the labels of one person, whose genuine pairs would count as impostors.

    Return the cleaned set and the counts of both findings. The calibration in `spec` is not used: it may be wrong.
    """
    labels = calibration_set.identity
    if len(set(labels)) < MIN_SCALE_IDENTITIES:
        return calibration_set, {}
    faces = Faces.of(np.full((len(labels), 4), np.nan), label=labels, embedding=calibration_set.clean)
    audit = audit_labels(replace(spec, calibration=Calibration()), faces)
    is_kept = np.ones(len(labels), bool)
    is_kept[[mislabel.index for mislabel in audit.mislabels if mislabel.is_certain]] = False
    if not is_kept.all():
        log.warning("%s: %d faces look mislabeled and are left out; audit-faces lists them", source, (~is_kept).sum())
    if pairs := [f"{labels[match.index]} and {labels[match.other_index]}" for match in audit.identity_matches]:
        log.warning(
            "%s: %d pairs of labels look like one person and are merged, such as %s",
            source,
            len(pairs),
            "; ".join(pairs[:MAX_LOGGED_PAIRS]),
        )
    metrics = {"mislabeled": int((~is_kept).sum()), "same_identity": len(pairs)}
    return replace(calibration_set, identity=audit.merged_labels)[is_kept], metrics
