"""Annotated images and face crops, written in the same directory structure as their source files."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from facecli.core.records import UNREADABLE, Faces, MediaItem, Pixels
from facecli.embedding.alignment import Preprocessing
from facecli.embedding.lookup import find_embedder
from facecli.io.images import LazyImage, encode_image
from facecli.io.output_directory import (
    IMAGES_KIND,
    OutputDirectory,
    find_common_directory,
    get_relative_name,
    require_no_input,
)
from facecli.landmarks.dataset import Dataset, iterate_original_samples
from facecli.landmarks.predictor import LandmarkModel
from facecli.runtime.batch_runner import NOT_DRAWN, BatchRunner
from facecli.visualization.drawing import draw_faces
from facecli.visualization.thumbnails import make_thumbnail

RENDER_BATCH_SIZE = 2000


@dataclass(frozen=True)
class _ImageRenderer:
    """Renders an item's output images. It is picklable, for the workers."""

    root: str  # the inputs' common directory
    draw: bool
    preprocessing: Preprocessing | None  # for aligned crops; None disables them
    margin: float | None  # for head shots, per side, as a fraction of the box size; None disables them

    def get_drawing_name(self, path: str, time: float = math.nan) -> str:
        name = get_relative_name(path, self.root) + ("" if math.isnan(time) else f"_{time:09.3f}s")
        return name if name.lower().endswith((".jpg", ".jpeg", ".png")) else f"{name}.jpg"

    def get_crop_name(self, path: str, face: int = 0) -> str:
        return f"{get_relative_name(path, self.root)}_{face}.{'png' if self.margin is None else 'jpg'}"

    def __call__(self, image: LazyImage, item: MediaItem) -> tuple[dict[str, bytes], dict[str, bytes]]:
        """Return the encoded drawing and the encoded crops of `item`, each by file name."""
        faces = item.detections
        drawing = {}
        crops = {}
        if self.draw:
            name = self.get_drawing_name(item.path, faces.time[0] if faces else math.nan)
            suffix = ".png" if name.lower().endswith(".png") else ".jpg"
            drawing[name] = encode_image(draw_faces(image.decode_at_scale()[0], faces), suffix)
        if self.preprocessing:
            for number, alignment in zip(
                faces.number, self.preprocessing.compute_alignments(image, faces), strict=True
            ):
                crops[self.get_crop_name(item.path, number)] = encode_image(
                    image.crop(alignment, self.preprocessing.size), ".png"
                )
        if self.margin is not None:
            for number, box in zip(faces.number, faces.box, strict=True):
                crops[self.get_crop_name(item.path, number)] = encode_image(
                    make_thumbnail(image, box, 1 + 2 * self.margin, keep_inside=True)
                )
        return drawing, crops


class ResultImageWriter:
    """Writes annotated images to `draw` and crops to `crops`. The constructor validates both, before any slow work."""

    def __init__(
        self,
        sources: Sequence[Path],
        items: Sequence[MediaItem],
        runner: BatchRunner,
        *,
        draw: Path | None,
        crops: Path | None = None,
        embedder: str | None = None,
        head_shot_margin: float | None = None,
    ) -> None:
        self._runner = runner
        self._directories = list[OutputDirectory | None]()
        if not draw and not crops:
            return
        paths = [item.path for item in items]
        preprocessing = find_embedder(embedder).preprocessing if crops and head_shot_margin is None else None
        self._renderer = _ImageRenderer(
            find_common_directory(paths, sources), bool(draw), preprocessing, head_shot_margin
        )
        directories_by_path: dict[Path, OutputDirectory] = {}  # `draw` and `crops` may be the same directory
        for directory, get_name in (draw, self._renderer.get_drawing_name), (crops, self._renderer.get_crop_name):
            if directory:
                require_no_input(directory, names := {path: get_name(path) for path in paths})
                directories_by_path.setdefault(
                    directory.resolve(), OutputDirectory(directory, IMAGES_KIND)
                ).require_names_available(names.values())
            self._directories.append(directories_by_path[directory.resolve()] if directory else None)

    def write_images(self, items: Iterable[MediaItem]) -> Iterator[MediaItem]:
        """Yield `items` unchanged, and write their images. Finally, remove the images of deleted source files."""
        if not self._directories:
            yield from items
            return
        runner = self._runner.for_repeat_pass()
        seen_paths = set[str]()
        for chunk in batched(items, RENDER_BATCH_SIZE, strict=False):
            for item, rendered in runner.map(self._renderer, [item for item in chunk if not item.is_unreadable]):
                for directory, files in zip(self._directories, rendered, strict=True):
                    for name, content in files.items():
                        if directory:
                            directory.write(name, content, item.path)
            seen_paths.update(os.path.abspath(item.path) for item in chunk)
            yield from chunk
        self._runner.counts[NOT_DRAWN] += runner.counts[UNREADABLE]
        for directory in set(filter(None, self._directories)):
            directory.remove_stale_files(
                lambda source: os.path.abspath(source) in seen_paths or not os.path.exists(source),
                is_only_writer=not runner.shard,
            )


def draw_results(directory: Path, sources: Sequence[Path], items: Sequence[MediaItem], runner: BatchRunner) -> None:
    list(ResultImageWriter(sources, items, runner, draw=directory).write_images(items))


def save_crops(path: Path, crops: Iterable[Pixels]) -> int:
    """Write `crops` to the directory `path` as 000001.png and so on, replacing an earlier run's. Return the count."""
    directory = OutputDirectory(path, IMAGES_KIND)
    number = 0
    directory.require_names_available(file.name for file in path.glob(f"{'[0-9]' * 6}.png"))
    for number, crop in enumerate(crops, 1):
        directory.write(f"{number:06}.png", encode_image(crop, ".png"))
    directory.remove_stale_files(os.path.isdir)  # an image without a source file records the directory as its source
    return number


def draw_predictions(directory: Path, dataset: Dataset, model: LandmarkModel) -> None:
    samples = iterate_original_samples(dataset)
    save_crops(
        directory,
        (draw_faces(sample.image, Faces.of(sample.box, points=[model.predict_sample(sample)])) for sample in samples),
    )
