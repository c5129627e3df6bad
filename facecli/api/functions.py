"""The API's functions: detection, landmarks, embedding, verification, clustering and reading result files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from facecli.api.arguments import (
    FilePath,
    ImageLike,
    check_boxes,
    check_count,
    check_flag,
    check_number,
    check_optional_path,
    check_path,
    check_rate,
    make_argument_error,
    open_image_argument,
    translate_os_errors,
)
from facecli.api.records import EmbeddedFaces, check_embedded, copy_faces, get_dimension_count
from facecli.core.embeddings import Embeddings
from facecli.core.records import Array, Faces, MediaItem
from facecli.detection.stage import DEFAULT_DETECTOR, DetectionStage
from facecli.embedding.lookup import find_matching_embedder
from facecli.embedding.stage import EmbeddingStage
from facecli.landmarks.predictor import LandmarkStage, MissingLandmarkStage
from facecli.pipeline.face_pipeline import Pipeline
from facecli.recognition.quality_threshold import passes_quality_threshold
from facecli.recognition.verdict import Verdict, select_pair_threshold, verify_main_faces
from facecli.runtime.stages import Stage, run_stages

if TYPE_CHECKING:
    import pandas as pd

MIN_FACE_SIZE = 4  # pixels


def detect(
    image: ImageLike,
    *,
    detector: FilePath = DEFAULT_DETECTOR,
    threshold: float | None = None,
    min_face: float | None = None,
) -> Faces:
    """Return each face's `box`, `prob` and five landmarks (`points`), in the upright `image`'s pixels, main face first.

    `threshold` is the minimum detection confidence, from 0 to 1. `min_face` is the minimum face size in pixels.
    """
    return _run_on_image([_make_detection_stage(detector, min_face, threshold), MissingLandmarkStage()], "image", image)


def predict_landmarks(
    image: ImageLike,
    *,
    model: FilePath = "face68",
    boxes: ArrayLike | None = None,
    detector: FilePath = DEFAULT_DETECTOR,
    min_face: float | None = None,
) -> Faces:
    """Return the faces in `image`, or those in `boxes`, (N, 4), with the landmarks of `model` as their `points`."""
    stages = [_make_detection_stage(detector, min_face), LandmarkStage(check_path("model", model))]
    return _run_on_image(stages, "image", image, boxes)


def embed(
    image: ImageLike,
    *,
    boxes: ArrayLike | None = None,
    embedder: FilePath | None = None,
    flip: bool = False,
    detector: FilePath = DEFAULT_DETECTOR,
    min_face: float | None = None,
) -> EmbeddedFaces:
    """Detect the faces in `image` as `detect` does, and add each one's `embedding` and `quality`, from 0 to 1.

    `boxes`, (N, 4), replaces the detection. The result then has one face per box, in the same order.
    """
    return embed_image(make_pipeline(embedder, flip, detector, min_face), "image", image, boxes)


def verify(
    first: ImageLike | EmbeddedFaces,
    second: ImageLike | EmbeddedFaces,
    *,
    embedder: FilePath | None = None,
    threshold: float | None = None,
    far: float | None = None,
    min_quality: float | None = None,
    flip: bool = False,
    detector: FilePath = DEFAULT_DETECTOR,
) -> Verdict:
    """Decide whether the main faces of `first` and `second`, each an image or embedded faces, have the same identity.

    The minimum score of a match is `threshold`, or that at the false match rate `far`, or else the embedder's.
    A face below `min_quality` gets no decision.
    """
    threshold = check_number("threshold", threshold)
    far = check_rate("far", far)
    min_quality = check_number("min_quality", min_quality, 0, 1)
    embedder = check_optional_path("embedder", embedder)
    sides = {"first": first, "second": second}
    specs = [side.spec for side in sides.values() if isinstance(side, EmbeddedFaces)]
    if specs and (embedder or len(specs) < 2):
        embedder = find_matching_embedder(specs[0], [embedder] if embedder else [])
    pipeline = make_pipeline(embedder, flip, detector).with_face_required()
    faces = {
        parameter: side if isinstance(side, Faces) else embed_image(pipeline, parameter, side)
        for parameter, side in sides.items()
    }
    first_faces, second_faces = _check_comparable(faces)
    threshold = select_pair_threshold(first_faces.spec, threshold, far)
    return verify_main_faces(first_faces.spec, first_faces, second_faces, threshold, min_quality)


def cluster_faces(
    faces: Sequence[EmbeddedFaces],
    *,
    threshold: float | None = None,
    min_faces: int = 2,
    min_quality: float | None = None,
) -> list[Array]:
    """Cluster `faces`, the results of `embed` for several images, by identity. Return the cluster IDs of each result.

    Cluster 0 is the largest, and -1 means unclustered. `threshold` is the mean score at which two clusters merge.
    """
    from facecli.recognition.clustering import cluster_embeddings

    threshold = check_number("threshold", threshold, -1, 1)
    min_faces = check_count("min_faces", min_faces)
    min_quality = check_number("min_quality", min_quality, 0, 1)
    if not isinstance(faces, list | tuple) or not all(isinstance(image_faces, Faces) for image_faces in faces):
        raise make_argument_error("faces", faces, "a list of the results of embed()")
    if not faces:
        return []
    results = _check_comparable({f"faces[{index}]": image_faces for index, image_faces in enumerate(faces)})
    embeddings = Embeddings.of(
        results[0].spec, [MediaItem(str(index), faces=part) for index, part in enumerate(results)]
    )
    usable = passes_quality_threshold(embeddings.faces, min_quality)
    cluster_ids = cluster_embeddings(embeddings, usable, threshold, min_faces)
    return np.split(cluster_ids, np.cumsum(list(map(len, results)))[:-1])


def read(path: FilePath) -> pd.DataFrame:
    """Read the result file at `path` with the columns of its CSV form. Embeddings are in one column, `embedding`."""
    from facecli.io.data_frames import read_data_frame

    with translate_os_errors():
        return read_data_frame(Path(check_path("path", path)))


def make_pipeline(
    embedder: FilePath | None = None,
    flip: bool = False,
    detector: FilePath = DEFAULT_DETECTOR,
    min_face: float | None = None,
) -> Pipeline:
    return Pipeline(
        _make_detection_stage(detector, min_face),
        EmbeddingStage(check_optional_path("embedder", embedder), check_flag("flip", flip)),
    )


def embed_image(pipeline: Pipeline, parameter: str, image: ImageLike, boxes: ArrayLike | None = None) -> EmbeddedFaces:
    """Run `pipeline` on `image`, which errors refer to as `parameter`."""
    faces = _run_on_image(pipeline.get_stages(), parameter, image, boxes)
    embedder = pipeline.embedding_stage.load()
    faces = faces or faces.replace_columns(embedding=np.empty((0, get_dimension_count(embedder))))
    return EmbeddedFaces(**faces.columns, spec=embedder.spec)


def _make_detection_stage(detector: FilePath, min_face: float | None, threshold: float | None = None) -> DetectionStage:
    return DetectionStage(
        check_path("detector", detector),
        check_number("threshold", threshold, 0, 1),
        check_number("min_face", min_face, MIN_FACE_SIZE),
    )


def _check_comparable(faces_by_parameter: Mapping[str, Faces]) -> list[EmbeddedFaces]:
    """Return the values of `faces_by_parameter`, which must be embedded faces of one embedder."""
    results: list[EmbeddedFaces] = []
    dimension_count = next((faces.embedding.shape[-1] for faces in faces_by_parameter.values() if faces), None)
    for parameter, faces in faces_by_parameter.items():
        results.append(check_embedded(parameter, faces, results[0].spec if results else None, dimension_count))
    return results


def _run_on_image(stages: Sequence[Stage], parameter: str, image: ImageLike, boxes: ArrayLike | None = None) -> Faces:
    with open_image_argument(parameter, image) as lazy_image:
        given_faces = None if boxes is None else Faces.of(check_boxes(boxes, lazy_image))
        (faces,) = run_stages(stages, [lazy_image], [given_faces], "cpu")
    return copy_faces(faces)
