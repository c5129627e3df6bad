"""Options that commands share. An option group is passed to the command as one object."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from facecli.cli.base import (
    COUNT,
    DIRECTORY,
    FRACTION,
    INPUT,
    MODEL,
    OUTPUT_DIRECTORY,
    RATE,
    TABLE,
    FiniteFloat,
    FiniteFloatRange,
    OutputPath,
    get_input_paths,
)
from facecli.cli.metrics import MetricsReporter, Requirement
from facecli.core.file_kinds import FileKind

DETECTOR_OPTION_NAMES = ("detector", "face_threshold", "min_face", "expect_face", "whole_image_fallback")

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _apply_options(callback: Callable[..., Any], options: Sequence[Decorator]) -> Callable[..., Any]:
    """Decorate `callback` with `options`, so that the help lists them in that order."""
    for option in reversed(options):
        callback = option(callback)
    return callback


def group_options(name: str, factory: Callable[..., Any], *options: Decorator) -> Decorator:
    """Return a decorator that adds `options`, and passes `factory(**option_values)` to the command as `name`."""
    stub_command = click.command(name)(_apply_options(lambda: None, options))
    keys = [param.name or "" for param in stub_command.params]

    def decorate(callback: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(callback)
        def wrapper(**values: Any) -> Any:
            return callback(**{name: factory(**{key: values.pop(key) for key in keys})}, **values)

        return _apply_options(wrapper, options)

    return decorate


def _parse_shard(_ctx: click.Context, _param: click.Parameter, value: str | None) -> tuple[int, int] | None:
    """Parse "I/N" into the 1-based shard index and the shard count."""
    if value is None:
        return None
    match = re.fullmatch(r"(\d+)/(\d+)", value)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter("write I/N, with I from 1 to N")
    return int(match[1]), int(match[2])


def reject_options(names: Iterable[str], reason: str) -> None:
    """Raise a usage error with `reason` if an option in `names` was given, so that none is silently ignored."""
    ctx = click.get_current_context()
    for param in ctx.command.params:
        if param.name in names and ctx.get_parameter_source(param.name or "") is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{param.opts[-1]} cannot apply {reason}")


def reject_media_options(sources: Iterable[Path]) -> None:
    """Reject the options that apply only to photos and videos if all `sources` are embeddings files."""
    from facecli.pipeline.embedding_loader import are_embedding_files

    if all(are_embedding_files([source]) for source in sources):
        reject_options((*DETECTOR_OPTION_NAMES, "flip", "videos"), "to stored embeddings; give it to embed")


def _create_runner(**values: Any) -> Any:
    from facecli.runtime.batch_runner import BatchRunner

    return click.get_current_context().with_resource(BatchRunner(**values))


def _create_detection_stage(**values: Any) -> Any:
    from facecli.detection.stage import DetectionStage

    return DetectionStage(**{name.removeprefix("face_"): value for name, value in values.items() if value is not None})


def _create_training_config(**values: Any) -> Any:
    """Create a `TrainingConfig`. Its `recipe` stores click's parameter names in the model file: do not rename them."""
    from facecli.training.config import TrainingConfig

    ctx = click.get_current_context()

    def strip_directories(value: Any) -> Any:
        """Reduce the paths in `value` to file names, because a model is shared together with its provenance."""
        if isinstance(value, tuple):
            return list(map(strip_directories, value))
        return value.name if isinstance(value, Path) else value

    excluded_names = ("output", "log_dir", "loaders", "workers", "scheduler", "metrics", "require", "plot")
    recipe = {
        name: strip_directories(value) for name, value in sorted(ctx.params.items()) if name not in excluded_names
    }
    recipe |= {
        name: Path(recipe[name]).name for name in ("detector", "embedder", "teacher", "init") if recipe.get(name)
    }
    return TrainingConfig(**values, recipe=recipe).with_input_files(get_input_paths(ctx))


media_sources = click.argument("sources", metavar="PHOTOS...", nargs=-1, required=True, type=INPUT)
table_output = click.option("-o", "--output", type=TABLE, help="The CSV to write.  [default: standard output]")
images = click.option(
    "--images", type=DIRECTORY, help="Base of relative paths in files.  [default: each file's directory]"
)
videos = click.option("--videos", is_flag=True, help="Also read the videos in input directories.")
draw = click.option("--draw", type=OUTPUT_DIRECTORY, help="Save the photos here, with the results drawn on them.")
copy = click.option("--copy", is_flag=True, help="Fill --folders with copies of the photos, in place of links.")
plot = click.option(
    "--plot", type=OutputPath(".png", ".svg", ".pdf", kind=FileKind.PLOT), help="Save a plot of the curve."
)
seed = click.option("--seed", type=click.IntRange(0, 2**31), default=0, help="Random seed.")
embedder = click.option(
    "--embedder", type=MODEL, help="A name, such as faceid-small, or an h5 or ONNX file.  [default: faceid-large]"
)
multiple_embedders = click.option(
    "--embedder", type=MODEL, multiple=True, help="A name or a file; may be repeated.  [default: the gallery's]"
)
min_quality = click.option("--min-quality", type=FRACTION, help="Minimum face quality for a decision.  [default: 0.2]")
labels = click.option("--labels", type=INPUT, help="Your labels file. Its labels are never overridden.")
writable_labels = click.option(
    "--labels",
    type=OutputPath(".csv", ".tsv", kind=FileKind.LABELS, allow_stream=False),
    required=True,
    help="Your labels file. It is created if it does not exist.",
)
gallery = click.option(
    "--gallery", type=INPUT, multiple=True, help="A directory per person, a list or embeddings; may be repeated."
)
identification_threshold = click.option(
    "--threshold", type=FiniteFloat(), help="Minimum similarity of a match, such as a cosine.  [default: calibrated]"
)
stored_embeddings = click.option(
    "--embeddings", type=INPUT, multiple=True, help="Take the photos' embeddings from this file; may be repeated."
)
flip = click.option("--flip", is_flag=True, help="Average each embedding with that of the mirror image.")
expect_face = click.option("--expect-face", is_flag=True, help="Retry more leniently if no face is detected.")
whole_image_fallback = click.option(
    "--whole-photo", "whole_image_fallback", is_flag=True, help="Use the whole photo if no face is detected."
)
scheme = click.option(
    "--scheme", "scheme_file", type=INPUT, help="A TOML file with the landmarks' mirror map, groups and eyes."
)


def add_model_output_option(kind: FileKind) -> Decorator:
    return click.option("-o", "--output", type=OutputPath(".h5", kind=kind), required=True, help="The model to write.")


def add_batch_options(*, shard: bool = False) -> Decorator:
    """Add the batch options, with `--shard` if `shard` is true, and pass a `BatchRunner` as `runner`."""
    options = [
        click.option("-j", "--workers", type=COUNT, help="Number of worker processes.  [default: the usable CPUs]"),
        click.option("--scheduler", metavar="ADDRESS", help="Use the workers of this Dask scheduler."),
        click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", help="Inference device."),
        click.option("--strict", is_flag=True, help="Fail on the first unreadable photo."),
    ]
    if shard:
        options.append(
            click.option("--shard", metavar="I/N", callback=_parse_shard, help="Process only shard I of N, from 1.")
        )
    return group_options("runner", _create_runner, *options)


def add_loader_options(
    *detector_options: Decorator, multiple: bool = False, with_flip: bool = True, shard: bool = False
) -> Decorator:
    """Add the embedder, detector and batch options, and pass an `EmbeddingLoader` as `loader`.

    `detector_options` are added to the detector's group. If `multiple` is true, `--embedder` may be repeated.
    `with_flip` and `shard` add `--flip` and `--shard`.
    """

    def create_loader(
        embedder: Any, detection_stage: Any, runner: Any, images: Path | None, videos: bool, flip: bool = False
    ) -> Any:
        from facecli.embedding.stage import EmbeddingStage
        from facecli.pipeline.embedding_loader import EmbeddingLoader
        from facecli.pipeline.face_pipeline import Pipeline

        embedders = embedder if multiple else [embedder] if embedder else []
        output = click.get_current_context().params.get("output")
        return EmbeddingLoader(
            Pipeline(detection_stage, EmbeddingStage(flip=flip)), runner, embedders, images, output, videos
        )

    def decorate(callback: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(callback)
        def wrapper(**values: Any) -> Any:
            names = ("embedder", "detection_stage", "runner", "images", "videos", "flip")
            loader = create_loader(**{name: values.pop(name) for name in names if name in values})
            return callback(loader=loader, **values)

        options: list[Decorator] = [images, videos, multiple_embedders if multiple else embedder]
        if with_flip:
            options.append(flip)
        options += [add_detector_options(*detector_options), add_batch_options(shard=shard)]
        return _apply_options(wrapper, options)

    return decorate


def add_detector_options(*extra_options: Decorator, threshold_flag: str = "--detector-threshold") -> Decorator:
    """Add the detector options and `extra_options`, and pass a `DetectionStage` as `detection_stage`."""
    return group_options(
        "detection_stage",
        _create_detection_stage,
        click.option("--detector", type=MODEL, help="facebox, mtcnn, yunet or a file.  [default: facebox]"),
        click.option(
            threshold_flag, "face_threshold", type=FRACTION, help="Minimum face probability.  [default: the detector's]"
        ),
        click.option(
            "--min-face",
            type=FiniteFloatRange(min=4),
            metavar="PX",
            help="Minimum face size.  [default: 16, or more in a large photo]",
        ),
        *extra_options,
    )


def add_metrics_options(names: str) -> Decorator:
    """Add `--metrics` and `--require`, and pass a `MetricsReporter` as `reporter`.

    `names` holds space-separated glob patterns of the metrics that `--require` accepts.
    """
    return group_options(
        "reporter",
        MetricsReporter,
        click.option("--metrics", type=OutputPath(".json", kind=FileKind.METRICS), help="Save the metrics as JSON."),
        click.option(
            "--require",
            type=Requirement(names.split()),
            multiple=True,
            help=f"Exit with 3 unless this holds, as in 'NAME>=0.9'. Metrics: {', '.join(names.split())}.",
        ),
    )


def add_training_options(*, patience: int = 0, val_fraction: float = 0.1, init: Decorator | None = None) -> Decorator:
    """Add the training options, and pass a `TrainingConfig` as `config`.

    `patience` and `val_fraction` are the defaults of their options. `init` replaces the `--init` option.
    """
    return group_options(
        "config",
        _create_training_config,
        click.option(
            "--epochs", type=COUNT, help="Passes over the data. This and the next four default to the network's own."
        ),
        click.option("--batch-size", type=click.IntRange(min=2), help="Samples per step."),
        click.option(
            "--lr",
            type=FiniteFloatRange(0, min_open=True),
            help="Peak learning rate, between a warm-up and a cosine decay.",
        ),
        click.option("--weight-decay", type=FiniteFloatRange(0), help="Decoupled weight decay."),
        click.option(
            "--optimizer", type=click.Choice(["adamw", "nesterov"]), help="AdamW, or SGD with Nesterov momentum."
        ),
        click.option("--momentum", type=RATE, default=0.9, help="The optimizer's momentum."),
        click.option(
            "--patience",
            type=click.IntRange(0),
            default=patience,
            help="Stop after this many epochs without improvement; 0: never.",
        ),
        click.option(
            "--val-fraction",
            type=FiniteFloatRange(0, 0.9),
            default=val_fraction,
            help="Fraction held out for validation.",
        ),
        init or click.option("--init", type=INPUT, help="Start from the weights of this file or bundled model."),
        click.option(
            "--log-dir", type=OUTPUT_DIRECTORY, help="Directory for NAME.log.csv.  [default: beside the model]"
        ),
        click.option("--loaders", type=click.IntRange(0), default=0, help="Data loader processes; 0 uses one thread."),
        seed,
    )
