"""Verification of pairs of photos: embedding, scoring and threshold selection."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.embeddings import Embeddings
from facecli.core.errors import FacecliError
from facecli.core.numeric import round_for_output
from facecli.core.pairs import ComparedFace, Pair
from facecli.core.records import NO_FACE, Array, MediaItem
from facecli.io.directory_scan import is_image
from facecli.io.pairs import read_pairs
from facecli.io.paths import PathResolver, get_path_key
from facecli.pipeline.embedding_loader import EmbeddingLoader
from facecli.recognition.impostor_model import (
    estimate_threshold_at_fmr,
    get_min_impostor_count,
    get_threshold_at_fmr,
    is_default_fmr_at_least,
)
from facecli.recognition.quality_threshold import passes_quality_threshold
from facecli.recognition.verification import EmbeddedPairs, Scorer

NOT_IN_EMBEDDINGS = "not in the embeddings file"
MAX_CALIBRATION_PAIRS = 1_000_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class VerificationConfig:
    """The scorer of pairs, and the source of the threshold if it is not the model's default."""

    verifier: Path | None = None
    threshold: float | None = None
    far: float | None = None
    known: Sequence[Path] = ()
    min_quality: float | None = None


def collect_pairs(sources: Sequence[Path], images: Path | None) -> list[Pair]:
    if len(sources) == 2:
        resolver = PathResolver(None, images)
        return [Pair(resolver.resolve(str(sources[0])), resolver.resolve(str(sources[1])))]
    if is_image(sources[0]):
        raise FacecliError(f"{sources[0]}: one photo cannot be verified; give two, or a pairs file")
    return read_pairs(sources[0], images)


def verify_pairs(
    pairs: list[Pair],
    source: Path,
    config: VerificationConfig,
    embedding_files: Sequence[Path],
    loader: EmbeddingLoader,
) -> tuple[list[Pair], float]:
    """Return `pairs` with their scores and match decisions, and the threshold. `source` prefixes error messages."""
    verifier = None
    calibration_faces = None
    is_impostor = np.array([pair.same is False for pair in pairs])
    if config.verifier:
        from facecli.pipeline.model_loading import load_verifier  # imports all of identification

        verifier = load_verifier(config.verifier)
    if config.known:
        calibration_faces = replace(loader, images=None).load_gallery(
            config.known, verifier.spec if verifier else None, file_names=False
        )
    elif config.far and (verifier or is_impostor.any()):
        _require_impostor_count(int(is_impostor.sum()), config.far, source)  # fail before embedding
    spec_source = verifier or calibration_faces
    embedded = embed_pairs(
        pairs, embedding_files, loader, None if spec_source is None else spec_source.spec, config.min_quality
    )
    scorer = verifier or Scorer.from_spec(embedded.spec)
    scores = embedded.compute_scores(scorer)
    if not config.far:
        threshold = scorer.threshold if config.threshold is None else config.threshold
    elif calibration_faces is not None:
        impostor_scores = _score_impostor_pairs(calibration_faces, scorer, config)
        threshold = _estimate_threshold(impostor_scores, config.far, config.known[0])
    elif is_impostor.any():
        threshold = _estimate_threshold(scores[is_impostor & embedded.is_usable], config.far, source)
    else:
        threshold = get_threshold_at_fmr(scorer.spec, config.far)
    if config.far and not verifier and is_default_fmr_at_least(scorer.spec, config.far):
        threshold = max(threshold, scorer.threshold)  # a rate that is measured on easy pairs must not accept more
    return embedded.apply_threshold(scores, threshold), threshold


def find_multi_face_paths(pairs: Sequence[Pair]) -> list[str]:
    """Return the distinct photos of the embedded `pairs` that have more than one face."""
    sides = (side for pair in pairs for side in ((pair.first, pair.face1), (pair.second, pair.face2)))
    return sorted({path for path, face in sides if face and face.face_count > 1})


def embed_pairs(
    pairs: list[Pair],
    embedding_files: Sequence[Path],
    loader: EmbeddingLoader,
    expected_spec: EmbedderSpec | None = None,
    min_quality: float | None = None,
) -> EmbeddedPairs:
    """Embed each photo in `pairs` once, or read its embedding from `embedding_files` if any are given."""
    paths = dict.fromkeys(path for pair in pairs for path in (pair.first, pair.second))
    keys = {path: get_path_key(path) for path in paths}
    if embedding_files:
        embeddings = loader.load_stored(embedding_files, expected_spec).drop_augmented()
    else:
        items = [MediaItem(path) for path in {key: path for path, key in keys.items()}.values()]
        embeddings = replace(loader, pipeline=loader.pipeline.with_face_required()).embed(items, expected_spec)
    index_by_key = {
        get_path_key(embeddings.path[index]): index for index in np.flatnonzero(embeddings.faces.number == 0).tolist()
    }
    failures = {get_path_key(item.path): item.status or NO_FACE for item in embeddings.faceless_items}
    if missing_paths := [path for path, key in keys.items() if key not in index_by_key and key not in failures]:
        if len(missing_paths) == len(keys):
            raise FacecliError(
                f"{embedding_files[0]}: holds none of the pairs' photos, such as {missing_paths[0]}; see `images=`"
            )
        log.warning(
            "%s: lacks %d of the pairs' photos, such as %s", embedding_files[0], len(missing_paths), missing_paths[0]
        )
    main_faces = {path: index_by_key.get(key, failures.get(key, NOT_IN_EMBEDDINGS)) for path, key in keys.items()}
    faces_by_key = _describe_compared_faces(embeddings, index_by_key)
    pairs = [
        replace(pair, face1=faces_by_key.get(keys[pair.first]), face2=faces_by_key.get(keys[pair.second]))
        for pair in pairs
    ]
    return EmbeddedPairs.of(pairs, embeddings.spec, embeddings.faces, main_faces, min_quality)


def _describe_compared_faces(embeddings: Embeddings, index_by_key: Mapping[str, int]) -> dict[str, ComparedFace]:
    """Return the face count and main box of each readable photo. `index_by_key` locates the main faces."""
    face_counts = Counter(embeddings.path)
    boxes = round_for_output(embeddings.faces.box).tolist()
    faceless = {
        get_path_key(item.path): ComparedFace(0, None) for item in embeddings.faceless_items if not item.is_unreadable
    }
    return faceless | {
        key: ComparedFace(face_counts[embeddings.path[index]], tuple(boxes[index]))
        for key, index in index_by_key.items()
    }


def _estimate_threshold(impostor_scores: Array, far: float, source: object) -> float:
    _require_impostor_count(len(impostor_scores), far, source)
    return estimate_threshold_at_fmr(impostor_scores, far)


def _require_impostor_count(count: int, far: float, source: object) -> None:
    if count < get_min_impostor_count(far):
        raise FacecliError(
            f"{source}: {count} impostor pairs are too few; `far={far:g}` needs {get_min_impostor_count(far)}"
        )


def _score_impostor_pairs(labeled: Embeddings, scorer: Scorer, config: VerificationConfig) -> Array:
    """Return the scores of all impostor pairs in `labeled`, or of a fixed sample of `MAX_CALIBRATION_PAIRS`."""
    scorer.spec.require_match(labeled.spec, config.known[0])
    faces = labeled.drop_augmented().faces
    faces = faces[(faces.identity != "") & passes_quality_threshold(faces, config.min_quality)]
    if len(faces) ** 2 <= 2 * MAX_CALIBRATION_PAIRS:
        pair_indices = np.column_stack(np.triu_indices(len(faces), 1))
    else:
        pair_indices = np.random.default_rng(0).integers(len(faces), size=(MAX_CALIBRATION_PAIRS, 2))
    return scorer(faces.embedding, pair_indices[faces.label[pair_indices[:, 0]] != faces.label[pair_indices[:, 1]]])
