"""Anonymization of images and videos: write copies, under the original names, with the faces masked."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from facecli.anonymization.copy_formats import assign_copy_names
from facecli.anonymization.detection import MaskDetectionStage
from facecli.anonymization.image_writer import decode_for_copy, encode_image_copy
from facecli.anonymization.mask_plan import Decision, MaskPlan
from facecli.anonymization.masking import MaskAction, Masks, draw_masks
from facecli.anonymization.policy import MaskingPolicy, get_default_threshold
from facecli.anonymization.public_directory import PublicDirectory
from facecli.anonymization.video_masks import VideoMasks
from facecli.anonymization.video_writer import write_video_copy
from facecli.core.cache_keys import compute_digest, parse_digest
from facecli.core.embeddings import Embeddings
from facecli.core.errors import FacecliError, UnreadableMediaError
from facecli.core.records import UNREADABLE, Array, MediaItem
from facecli.core.tracks import Tracks
from facecli.io.images import LazyImage, load_image_at, require_unchanged
from facecli.io.output_directory import find_common_directory, get_relative_name, require_no_input
from facecli.io.videos import compute_video_digest, is_video
from facecli.pipeline.embedding_loader import EmbeddingLoader
from facecli.pipeline.face_pipeline import Pipeline
from facecli.runtime.batch_runner import BatchRunner, PassState
from facecli.runtime.progress import show_progress
from facecli.runtime.result_cache import ResultCache
from facecli.tracking.config import ANONYMIZATION_CONFIG
from facecli.tracking.stage import TrackingStage


@dataclass(frozen=True)
class CopyOptions:
    style: str = "blur"  # blur, mosaic or solid
    keep_attribution: bool = False  # whether a copy keeps the author and the copyright notice


@dataclass(frozen=True)
class AnonymizationResult:
    plans: list[MaskPlan]  # of the files that were copied
    copy_paths: dict[str, Path]  # by input path, also for the inputs that were not copied
    error_count: int
    unmet_paths: list[str]  # the inputs in which a row asks for a mask, and which were not copied

    def format_summary(self) -> str:
        video_count = sum(is_video(plan.path) for plan in self.plans)
        counts = Counter(decision for plan in self.plans for decision in plan.decisions.tolist())
        undetected_count = sum(len(plan.undetected_rows) for plan in self.plans)
        hidden = f"{counts[Decision.MASKED] + counts[Decision.SELECTED] + undetected_count} faces hidden"
        if counts[Decision.NOT_RULED_OUT]:
            hidden += f", {counts[Decision.NOT_RULED_OUT]} more that could not be ruled out"
        kept_counts = Counter(name for plan in self.plans for name in plan.kept_identities)
        identities = ", ".join(f"{name} {count}" for name, count in sorted(kept_counts.items()))
        details = f" ({identities})" if identities else ""
        faceless_count = sum(not plan.faces and not plan.undetected_rows for plan in self.plans)
        return (
            f"{len(self.plans) - video_count} photos and {video_count} videos copied, {hidden}, "
            f"{counts[Decision.VISIBLE]} kept{details}, {faceless_count} copies without a face, "
            f"{self.error_count} had errors. Look at the copies before you publish them"
        )


@dataclass(frozen=True)
class _Masker:
    options: CopyOptions
    confidence_threshold: float  # the detector's default threshold

    def select_actions(self, plan: MaskPlan) -> Array:
        """Return the `MaskAction` value for each face of `plan`, shape (N,)."""
        is_confident = (plan.detections.prob >= self.confidence_threshold) | (plan.decisions == Decision.SELECTED)
        return np.select(
            [plan.decisions == Decision.VISIBLE, plan.decisions == Decision.IGNORED, is_confident],
            [MaskAction.UNMASKED, MaskAction.SKIPPED, MaskAction.MASK_HIGH_CONFIDENCE],
            MaskAction.MASK_LOW_CONFIDENCE,
        )

    def __call__(self, image: LazyImage, plan: MediaItem) -> bytes:
        """Return the encoded copy of `image` with the masks of `plan`."""
        assert isinstance(plan, MaskPlan)  # `BatchRunner.map` passes its items through unchanged
        require_unchanged(plan.cache_key, compute_digest(image.content))
        _require_maskable_rows(plan, image)
        face_masks = Masks.from_faces(plan.detections, self.select_actions(plan))
        pixels = decode_for_copy(image)
        masks = Masks.concat([face_masks, Masks.from_boxes(plan.row_boxes)])
        draw_masks((pixels, np.eye(3), 0), masks, self.options.style)
        return encode_image_copy(image.content, pixels, plan.path, keep_attribution=self.options.keep_attribution)


class Anonymizer:
    """Writes masked copies of `items`. The constructor validates `output_directory`, before any slow work."""

    def __init__(
        self,
        output_directory: Path,
        sources: Sequence[Path],
        items: Sequence[MediaItem],
        options: CopyOptions,
        loader: EmbeddingLoader,
    ) -> None:
        self._paths = [item.path for item in items]
        self._loader = loader
        self._runner = loader.runner
        root = find_common_directory(self._paths, sources)
        copy_names = assign_copy_names([get_relative_name(path, root) for path in self._paths])
        self._name_by_path = dict(zip(self._paths, copy_names, strict=True))
        require_no_input(output_directory, self._name_by_path)
        self._directory = PublicDirectory(output_directory)
        self._directory.require_names_available(self._name_by_path.values())
        self._masker = _Masker(options, get_default_threshold(loader))

    def write(self, policy: MaskingPolicy) -> AnonymizationResult:
        """Copy the inputs with the masks that `policy` decides on."""
        policy = policy.bind_rows(self._paths, self._directory.path.resolve())
        with self._directory.open_for_writing() as cache:
            embeddings, tracks_by_path = self._detect_faces(policy, cache)
            plans = policy.plan_masks(embeddings, tracks_by_path, self._loader)
            self._directory.content_digests = {plan.path: parse_digest(plan.cache_key) for plan in plans}
            copy_runner = self._runner.for_repeat_pass()
            uncorrected_files = policy.find_uncorrected_files(plans)
            for path, row in uncorrected_files.items():
                cause = f"not copied: {row.location} masks a face in {row.path}; add a row for this file too"
                copy_runner.record_failure(MediaItem(path), UnreadableMediaError(cause), PassState(len(self._paths)))
            plans = [plan for plan in plans if plan.path not in uncorrected_files]
            copied_plans = list(self._write_copies(plans, tracks_by_path, copy_runner, cache))
            self._directory.clean_stale_copies(self._paths)
        if not copied_plans:
            raise FacecliError(f"{self._paths[0]}: no file could be copied")
        return AnonymizationResult(
            copied_plans,
            {path: self._directory.path / name for path, name in self._name_by_path.items()},
            self._runner.counts[UNREADABLE] + copy_runner.counts[UNREADABLE],
            sorted(policy.list_requested_paths() - {plan.path for plan in copied_plans}),
        )

    def _detect_faces(self, policy: MaskingPolicy, cache: ResultCache | None) -> tuple[Embeddings, dict[str, Tracks]]:
        """Return the faces of the readable inputs, embedded if `policy` needs that, and each video's tracks by path."""
        pipeline = self._loader.get_matching_pipeline(None if policy.gallery is None else policy.gallery.spec)
        image_stage, video_stage = (
            MaskDetectionStage.from_options(pipeline.detection_stage, self._runner.device, is_video=for_video)
            for for_video in (False, True)
        )
        embedding_stage = pipeline.embedding_stage if policy.needs_embeddings else None
        stages = Pipeline(image_stage, embedding_stage).get_stages() if embedding_stage else [image_stage]
        tracking_stage = TrackingStage(video_stage, embedding_stage, config=ANONYMIZATION_CONFIG)
        pass_state = PassState(len(self._paths))
        writable_items = [MediaItem(path) for path in self._paths if self._check_output_path(path, pass_state)]
        images, videos = (
            [item for item in writable_items if is_video(item.path) == expects_video] for expects_video in (False, True)
        )
        tracked = list(self._runner.track_videos(tracking_stage, videos, cache, pass_state))
        items = [*self._runner.run_image_stages(stages, images, cache, pass_state), *(video for video, _ in tracked)]
        readable_items = [item for item in items if not item.is_unreadable]
        tracks_by_path = {video.path: tracks for video, tracks in tracked if tracks}
        return Embeddings.of(pipeline.embedding_stage.load().spec, readable_items), tracks_by_path

    def _check_output_path(self, path: str, pass_state: PassState) -> bool:
        """Return whether the copy of `path` may be written, and record a failure if not."""
        name = self._name_by_path[path]
        if not (is_available := self._directory.is_name_available(name, path)):
            cause = f"not copied: {self._directory.path / name} was changed, or is from another file; delete it first"
            self._runner.record_failure(MediaItem(path), UnreadableMediaError(cause), pass_state)
        return is_available

    def _write_copies(
        self, plans: list[MaskPlan], tracks_by_path: dict[str, Tracks], runner: BatchRunner, cache: ResultCache | None
    ) -> Iterator[MaskPlan]:
        """Write the copy of each of `plans`, and yield those that succeeded. `runner` records the failures."""
        image_plans = {plan.path: plan for plan in plans if plan.path not in tracks_by_path}
        for item, content in runner.map(self._masker, list(image_plans.values())):
            self._directory.write(self._name_by_path[item.path], content, item.path)
            yield image_plans[item.path]
        video_plans = [plan for plan in plans if plan.path in tracks_by_path]
        for plan in show_progress(video_plans, len(video_plans), "videos"):
            try:
                self._copy_video(plan, tracks_by_path[plan.path], cache)
            except UnreadableMediaError as error:
                runner.record_failure(plan, error, PassState(len(self._paths)))
            else:
                yield plan

    def _copy_video(self, plan: MaskPlan, tracks: Tracks, cache: ResultCache | None) -> None:
        """Write the masked copy of a video, unless `cache` shows that an interrupted run completed it."""
        name = self._name_by_path[plan.path]
        options = self._masker.options
        if plan.box_rows or plan.undetected_rows:
            _require_maskable_rows(plan, load_image_at(plan.path, tracks.frame_times[0]))
        actions = self._masker.select_actions(plan)
        settings = repr([options, actions.tolist(), [(row.label.box, row.interval) for row in plan.box_rows]])
        key = f"{plan.cache_key}/{hashlib.sha256(settings.encode()).hexdigest()}"
        if (
            cache
            and cache.has_key(key)
            and self._directory.reuse_file(name, str(cache.get_arrays(key)["signature"]), plan.path)
        ):
            return
        masks = VideoMasks.from_tracks(tracks, actions, plan.box_rows, options.style)
        with self._directory.reserve_temporary_path(name) as temporary_path:
            write_video_copy(plan.path, temporary_path, masks, keep_attribution=options.keep_attribution)
            require_unchanged(plan.cache_key, compute_video_digest(plan.path))
            signature = self._directory.commit_file(name, temporary_path, plan.path)
        if cache:
            cache.add_arrays(key, {"signature": np.array(signature)})


def _require_maskable_rows(plan: MaskPlan, image: LazyImage) -> None:
    """Raise `UnreadableMediaError` if a row of `plan` asks for a mask that has no location in `image`."""
    for row in plan.undetected_rows:
        if row.label.box is None:
            raise UnreadableMediaError(f"not copied: the face of {row.location} was not detected; give its box")
    image.require_boxes_inside(plan.row_boxes)
