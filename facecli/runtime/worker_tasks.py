"""The tasks that a worker runs on a chunk of media files. An unreadable file does not affect the others."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from facecli.core.cache_keys import compute_digest, make_cache_key
from facecli.core.errors import UnreadableMediaError
from facecli.core.records import Array, Faces, MediaItem
from facecli.io.images import LazyImage, load_image_at, read_image_bytes, require_unchanged
from facecli.io.videos import compute_video_digest, is_video
from facecli.runtime.stages import Stage, run_stages

# Moves part of a result (second argument) into an earlier one (first) in the worker, to reduce the data sent back.
type Merge[T] = Callable[[T, T], None]
type Job = tuple[MediaItem, str]  # an item, and the cache key of its stored result, or ""

MAX_BATCH_SIZE = 48  # images per call of `run_stages`
MAX_BATCH_PIXELS = 16_000_000  # a batch ends with the image that exceeds this total, which bounds its memory
OUT_OF_MEMORY_MESSAGE = "not enough memory for it"


def call_capturing_errors[T](function: Callable[..., T], *arguments: Any) -> T | UnreadableMediaError:
    """Return `function(*arguments)`, or an `UnreadableMediaError` if the media is unreadable or exhausts memory."""
    try:
        return function(*arguments)
    except UnreadableMediaError as error:
        return UnreadableMediaError(str(error))
    except MemoryError:
        return UnreadableMediaError(OUT_OF_MEMORY_MESSAGE)
    except cv2.error as error:
        if error.code != cv2.Error.StsNoMem:
            raise
        return UnreadableMediaError(OUT_OF_MEMORY_MESSAGE)


def map_images[T](
    function: Callable[[LazyImage, MediaItem], T], merge: Merge[T] | None, jobs: Iterable[Job]
) -> list[T | UnreadableMediaError]:
    """Return `function(image, item)`, or the error, for each of `jobs`. `merge` folds results into the first one."""
    results: list[T | UnreadableMediaError] = []
    first_result = None
    for item, _ in jobs:
        result = call_capturing_errors(lambda item: function(_load_image(item), item), item)
        results.append(result)
        if merge and not isinstance(result, UnreadableMediaError):
            if first_result is None:
                first_result = result
            else:
                merge(first_result, result)
    return results


@dataclass
class _JobState:
    """One job's progress through `run_stages_on_chunk`."""

    cache_key: str
    is_cached: bool = False
    image: LazyImage | None = None  # set only while the image is queued for the stages
    input_faces: Faces | None = None
    has_multiple_frames: bool = False
    result: Faces | UnreadableMediaError | None = None


def run_stages_on_chunk(
    stages: Sequence[Stage], settings: str, device: str, moved_keys: Array, jobs: Iterable[Job]
) -> list[tuple[str, Faces | None, bool] | UnreadableMediaError]:
    """Return `(cache_key, faces, has_multiple_frames)`, or the error, for each of `jobs`.

    `faces` is None for a cache hit: the key equals the job's stored key, or is in `moved_keys`, the sorted byte-string
    keys of cached files whose paths are no longer among the inputs.
    """
    states: list[_JobState] = []
    batch: list[_JobState] = []
    pixel_count = 0
    for item, stored_key in jobs:
        opened = call_capturing_errors(_open_job, item, stored_key, moved_keys, settings)
        state = opened if isinstance(opened, _JobState) else _JobState("", result=opened)
        states.append(state)
        if state.image:
            batch.append(state)
            pixel_count += math.prod(state.image.size)
        elif not state.is_cached and state.result is None:
            state.result = call_capturing_errors(_process_video_frames, stages, device, item)
        if len(batch) == MAX_BATCH_SIZE or pixel_count > MAX_BATCH_PIXELS:
            _process_batch(stages, device, batch)
            batch = []
            pixel_count = 0
    _process_batch(stages, device, batch)
    return [
        state.result
        if isinstance(state.result, UnreadableMediaError)
        else (state.cache_key, state.result, state.has_multiple_frames)
        for state in states
    ]


def split_by_frame(item: MediaItem) -> list[MediaItem]:
    """Split a video `item` into one item per frame that its boxes refer to. Return an image item unchanged."""
    if item.faces is None or not is_video(item.path):
        return [item]
    times, frame_indices = np.unique(item.faces.time, return_inverse=True)
    return [replace(item, faces=item.faces[frame_indices == index]) for index in range(len(times))]


def _get_box_cache_key(item: MediaItem) -> str:
    """Return the cache key that the boxes of `item` were computed under, or "" if it has no boxes."""
    return item.cache_key if item.faces and item.faces.has_box.any() else ""


def _load_image(item: MediaItem) -> LazyImage:
    return load_image_at(item.path, item.faces.time[0] if item.faces else math.nan, _get_box_cache_key(item))


def _serialize_input_faces(faces: Faces | None) -> bytes:
    """Return the part of the cache key that depends on `faces`. Stored keys encode None as one row without a box."""
    if faces is None:
        return _NO_INPUT_FACES_BYTES
    return b"".join(column.tobytes() for column in (faces.box, faces.prob, faces.points, faces.number, faces.seconds))


_NO_INPUT_FACES_BYTES: bytes = _serialize_input_faces(Faces.of([np.nan] * 4))


def _open_job(item: MediaItem, stored_key: str, moved_keys: Array, settings: str) -> _JobState:
    content = None if is_video(item.path) else read_image_bytes(item.path)
    digest = compute_video_digest(item.path) if content is None else compute_digest(content)
    require_unchanged(_get_box_cache_key(item), digest)
    cache_key = make_cache_key(digest, settings.encode(errors="replace") + _serialize_input_faces(item.faces))
    encoded_key = cache_key.encode()
    if cache_key == stored_key or encoded_key in moved_keys[np.searchsorted(moved_keys, encoded_key) :][:1]:
        return _JobState(cache_key, is_cached=True)
    if content is None:
        return _JobState(cache_key)
    image = LazyImage(content)
    return _JobState(cache_key, image=image, input_faces=item.faces, has_multiple_frames=image.has_multiple_frames)


def _process_video_frames(stages: Sequence[Stage], device: str, video: MediaItem) -> Faces:
    """Run `stages` on the tracks that a table gave for `video`, each in the one frame that its box refers to."""
    faces = Faces.concat(
        [run_stages(stages, [_load_image(frame)], [frame.detections], device)[0] for frame in split_by_frame(video)]
    )
    return faces[np.argsort(faces.number, kind="stable")]


def _process_batch(stages: Sequence[Stage], device: str, batch: list[_JobState]) -> None:
    """Set the `result` of each job in `batch`.

    A corrupt image raises only when a stage decodes it. The images are then retried singly, to isolate it.
    """
    results = call_capturing_errors(
        run_stages, stages, [state.image for state in batch], [state.input_faces for state in batch], device
    )
    for index, state in enumerate(batch):
        if isinstance(results, UnreadableMediaError) and len(batch) > 1:
            _process_batch(stages, device, [state])
        else:
            state.image = None
            state.result = results if isinstance(results, UnreadableMediaError) else results[index]
