"""Face detection in video frames.

By default frames are searched at regular intervals, on both sides of a cut, and wherever a face moves fast. With an
interval of 0, every frame is searched unless its pixels are unchanged.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, starmap

import cv2
import numpy as np

from facecli.core import iou_and_nms
from facecli.core.iou_and_nms import OverlapMetric
from facecli.core.records import TIME_TOLERANCE_SECONDS, Array, Boxes, Faces, Pixels
from facecli.core.serialization import serialize_record
from facecli.detection.stage import DetectionStage
from facecli.io.images import LazyImage
from facecli.io.videos import Frame
from facecli.runtime.stages import Stage, run_stages
from facecli.tracking.shot_boundaries import CUT_CONTEXT_FRAMES, CUT_MIN_DIFFERENCE, CUT_RATIO, compute_frame_difference
from facecli.tracking.track_embedder import TrackEmbedder
from facecli.tracking.tracker import Tracker

MIN_STABLE_IOU = 0.3  # a face whose boxes in two frames reach this IoU is interpolated between them
MAX_WINDOW_FRAMES = 12  # between two full-frame detections
# A frame is unchanged if no block of this size, in pixels, differs from the last searched frame by this mean, in levels
# of one color channel. The smallest detectable face holds several whole blocks, and sensor noise stays below the mean.
CHANGE_BLOCK_SIZE = 4
MIN_BLOCK_CHANGE = 6
PREFETCH_COUNT = 2  # the full-frame detections that are started before their results are needed
NO_BOXES = np.empty((0, 4))

type _FrameWindow = dict[int, Frame]  # consecutive frames, by index
type _FrameDetections = tuple[int, LazyImage, Faces]  # the frame index, the image, and its faces


@dataclass(frozen=True)
class VideoDetector:
    detection_stage: DetectionStage
    embedding_stages: Sequence[Stage]
    dimensions: int  # of an embedding, or 0 without an embedder
    extra_stages: Sequence[Stage]
    device: str
    interval: float  # seconds between two full-frame detections, or 0 for every frame
    confidence_threshold: float  # the detection probability from which a face is searched for in intermediate frames

    def detect_segment(self, frames: Iterable[Frame], tracker: Tracker) -> dict[str, Array]:
        """Return the columns of the faces in `frames`, their `frame` indices, and per-frame data for `link_segments`.

        `tracker` must be new. It selects the faces that need an embedding, and its tracks are discarded.
        """
        timeline = _Timeline()
        embedder = TrackEmbedder(tracker, self._embed_faces, self.dimensions)

        def run_face_stages(frame_detections: _FrameDetections) -> tuple[int, Faces]:
            frame_index, image, faces = frame_detections
            if self.dimensions:
                previous_time = timeline.times[max(0, frame_index - 1)]
                tracker.end_tracks(previous_time, is_new_shot=frame_index in timeline.shot_starts)
                faces = embedder.embed_faces(image, faces, frame_index, timeline.times[frame_index])
            return frame_index, run_stages(self.extra_stages, [image], [faces], self.device)[0]

        # Detect and embed on threads beside the decoder, so that a single segment also uses several cores.
        with ThreadPoolExecutor(2) as detection_executor, ThreadPoolExecutor(1) as serial_executor:
            detect_frames = self._detect_at_intervals if self.interval else self._detect_every_frame
            detections = detect_frames(timeline.split_into_windows(frames, self.interval), detection_executor)
            faces_by_frame = dict(serial_executor.map(run_face_stages, detections, buffersize=4))
        frame_indices = list(faces_by_frame)
        return serialize_record(Faces.concat([faces_by_frame[index] for index in frame_indices])) | {
            "frame": np.repeat(frame_indices, [len(faces_by_frame[index]) for index in frame_indices]).astype(int),
            "frame_times": np.array(timeline.times),
            "changes": np.array(timeline.differences),
            "end_thumbnails": np.array(timeline.end_thumbnails, np.uint8),
        }

    def _detect_every_frame(self, windows: Iterable[_FrameWindow], executor: Executor) -> Iterator[_FrameDetections]:
        """Yield the detections of every frame, in order. An unchanged frame has those of the last searched frame."""

        pending = deque[tuple[int, LazyImage, Future[Faces]]]()
        searched_pixels = None
        for index, frame in chain.from_iterable(window.items() for window in windows):
            pixels = frame.to_rgb()
            if searched_pixels is None or _has_changed(searched_pixels, pixels):
                searched_pixels = pixels
                image = LazyImage(pixels)
                future = executor.submit(self.detection_stage.detect_faces, image, self.device)
            pending.append((index, image, future))
            if len(pending) > PREFETCH_COUNT:
                yield _await_detections(*pending.popleft())
        yield from starmap(_await_detections, pending)

    def _detect_full_frame(self, window: _FrameWindow) -> tuple[_FrameWindow, _FrameDetections]:
        """Run full-frame detection on the last frame of `window`."""
        image = LazyImage(window[max(window)].to_rgb())
        return window, (max(window), image, self.detection_stage.detect_faces(image, self.device))

    def _detect_at_intervals(self, windows: Iterable[_FrameWindow], executor: Executor) -> Iterator[_FrameDetections]:
        """Yield, in order, the detections in the last frame of each window and in the other frames that need any."""
        previous_faces = Faces.of()
        for window, (end, image, faces) in executor.map(self._detect_full_frame, windows, buffersize=PREFETCH_COUNT):
            yield from self._detect_between(window, (min(window) - 1, previous_faces), (end, faces), NO_BOXES)
            yield end, image, faces
            previous_faces = faces

    def _detect_between(
        self, frames: _FrameWindow, first: tuple[int, Faces], last: tuple[int, Faces], stable_boxes: Boxes
    ) -> Iterator[_FrameDetections]:
        """Bisect the frames between `first` and `last`, detecting near each face that appears, disappears or moves.

        `first` and `last` are (frame index, faces). Detections on `stable_boxes` cause no further search. They are
        still yielded, because a track without its own detection could be assigned that of a face which passes it.
        """
        start, start_faces = first
        end, end_faces = last
        if end - start < 2:
            return
        overlaps = iou_and_nms.compute_iou(start_faces.box, end_faces.box) >= MIN_STABLE_IOU
        stable_boxes = np.vstack(
            [stable_boxes, start_faces.box[overlaps.any(axis=1)], end_faces.box[overlaps.any(axis=0)]]
        )
        start_faces = start_faces[~overlaps.any(axis=1)]
        end_faces = end_faces[~overlaps.any(axis=0)]
        moving_faces = (start_faces, end_faces)
        search_boxes = np.vstack([faces.box[faces.prob >= self.confidence_threshold] for faces in moving_faces])
        if len(search_boxes):
            middle = (start + end) // 2
            image = LazyImage(frames[middle].to_rgb())
            detections = self.detection_stage.detect_faces_near(image, search_boxes, self.device)
            stable_overlaps = iou_and_nms.compute_iou(detections.box, stable_boxes, overlap_metric=OverlapMetric.IOMIN)
            middle_faces = detections[(stable_overlaps < MIN_STABLE_IOU).all(axis=1)]
            yield from self._detect_between(frames, (start, start_faces), (middle, middle_faces), stable_boxes)
            yield middle, image, detections
            yield from self._detect_between(frames, (middle, middle_faces), (end, end_faces), stable_boxes)

    def _embed_faces(self, image: LazyImage, faces: Faces) -> Faces:
        return run_stages(self.embedding_stages, [image], [faces], self.device)[0]


def _await_detections(frame_index: int, image: LazyImage, future: Future[Faces]) -> _FrameDetections:
    return frame_index, image, future.result()


def _has_changed(reference: Pixels, pixels: Pixels) -> bool:
    """Return whether any block of `pixels` differs from `reference` by `MIN_BLOCK_CHANGE`."""
    difference = cv2.absdiff(reference, pixels)
    # The partial blocks at the borders are left out, because an integer factor is several times as fast.
    height, width = (max(1, length // CHANGE_BLOCK_SIZE) for length in pixels.shape[:2])
    whole_blocks = difference[: height * CHANGE_BLOCK_SIZE, : width * CHANGE_BLOCK_SIZE]
    return bool(cv2.resize(whole_blocks, (width, height), interpolation=cv2.INTER_AREA).max() >= MIN_BLOCK_CHANGE)


@dataclass
class _Timeline:
    times: list[float] = field(default_factory=list)
    differences: list[float] = field(default_factory=list)  # between each frame and its predecessor
    end_thumbnails: list[Array] = field(default_factory=list)  # of the first and the last frame
    shot_starts: set[int] = field(default_factory=set)  # indices of frames that differ abruptly from the previous
    _mean_differences: list[float] = field(default_factory=list)

    def split_into_windows(self, frames: Iterable[Frame], interval: float) -> Iterator[_FrameWindow]:
        """Split `frames` into windows of `interval` seconds. The first frame of a shot is a window of its own."""
        window: _FrameWindow = {}
        for index, frame in enumerate(frames):
            is_shot_start = self._add_frame(frame) or not index
            if is_shot_start:
                self.shot_starts.add(index)
            if is_shot_start and window:
                yield window
                window = {}
            window[index] = frame
            if (
                is_shot_start
                or len(window) == MAX_WINDOW_FRAMES
                or frame.time - self.times[min(window) - 1] > interval - TIME_TOLERANCE_SECONDS
            ):
                yield window
                window = {}
        if window:
            yield window

    def _add_frame(self, frame: Frame) -> bool:
        """Record `frame`, and return whether all or part of it differs abruptly from the previous frame."""
        thumbnail = frame.make_thumbnail()
        end_thumbnails = self.end_thumbnails
        self.times.append(frame.time)
        self.differences.append(compute_frame_difference(thumbnail, end_thumbnails[-1]) if end_thumbnails else 0)
        self._mean_differences.append(float(cv2.absdiff(thumbnail, end_thumbnails[-1]).mean()) if end_thumbnails else 0)
        self.end_thumbnails = [end_thumbnails[0] if end_thumbnails else thumbnail, thumbnail]
        recent_differences = (
            differences[-1 - CUT_CONTEXT_FRAMES :] for differences in (self.differences, self._mean_differences)
        )
        return any(
            latest > CUT_MIN_DIFFERENCE + CUT_RATIO * max(preceding, default=0)
            for *preceding, latest in recent_differences
        )
