from pathlib import Path
from typing import TYPE_CHECKING

import click

from facecli.cli import options
from facecli.cli.base import COUNT, INPUT, RATE, FiniteFloatRange, OutputPath, command, print_status

if TYPE_CHECKING:
    from facecli.runtime.batch_runner import BatchRunner

MIN_FAR = 1e-5
MAX_IMPOSTOR_COUNT = 3_000_000  # the count for MIN_FAR


@command("make-pairs")
@click.argument("sources", metavar="PEOPLE...", nargs=-1, required=True, type=INPUT)
@options.table_output
@click.option(
    "--held-out", type=OutputPath(allow_stream=False), help="Hold out some people, and save their pairs here."
)
@click.option(
    "--held-out-share", "held_out_fraction", type=RATE, default=0.2, help="Fraction of the people to hold out."
)
@click.option(
    "--folds", "fold_count", type=COUNT, default=10, help="Number of folds; reduced if there are too few people."
)
@click.option(
    "--per-person", "max_pairs_per_identity", type=COUNT, default=20, help="Maximum genuine pairs per person."
)
@click.option(
    "--far",
    type=FiniteFloatRange(MIN_FAR, 1, max_open=True),
    help="Write enough impostor pairs to measure this false match rate (FMR) in each group.",
)
@click.option(
    "--impostors",
    "impostor_count",
    type=click.IntRange(1, MAX_IMPOSTOR_COUNT),
    help="Minimum impostor pairs in each group, if that many exist.  [default: one per genuine pair]",
)
@click.option("--groups", type=INPUT, help="A CSV with label,group.  [default: the group column of PEOPLE]")
@options.seed
@options.images
@options.add_batch_options()
def main(
    sources: tuple[Path, ...],
    output: Path | None,
    held_out: Path | None,
    held_out_fraction: float,
    fold_count: int,
    max_pairs_per_identity: int,
    far: float | None,
    impostor_count: int | None,
    groups: Path | None,
    seed: int,
    images: Path | None,
    runner: BatchRunner,
) -> None:
    """Make labeled pairs for verify-pairs and train-verifier, by default half genuine and half impostor.

    PEOPLE are a directory with a subdirectory per person, a list with labels, or embeddings. No person is in two folds,
    or in both files. Only the label of a photo's main face counts. Duplicates and unreadable files are skipped.

    \b
      make-pairs people/ -o pairs.csv --held-out test.csv
      make-pairs people/ -o pairs.csv --groups ages.csv --far 0.001
    """
    from facecli.io.identity_groups import has_group_column, read_identity_groups
    from facecli.io.pairs import write_pairs
    from facecli.training.data.pair_candidates import group_images_by_identity
    from facecli.training.data.pairs import PairConfig, get_target_impostor_count, make_pairs, validate_impostor_count

    options.reject_options([] if held_out else ["held_out_fraction"], "without --held-out")
    options.reject_options(["impostor_count"] if far else [], "with --far")
    config = PairConfig(
        held_out_fraction if held_out else 0,
        fold_count,
        max_pairs_per_identity,
        get_target_impostor_count(far) if far else impostor_count or 0,
        read_identity_groups([groups] if groups else list(filter(has_group_column, sources))),
        seed,
    )
    paths_by_identity = group_images_by_identity(sources, images, runner)
    pairs, held_out_pairs = make_pairs(paths_by_identity, config)
    if far:
        validate_impostor_count(pairs, far, "people")
    if far and held_out:
        validate_impostor_count(held_out_pairs, far, "held-out people")
    write_pairs(output, pairs, images)
    if held_out:
        write_pairs(held_out, held_out_pairs, images)
    summary = f"{len(paths_by_identity)} people gave {len(pairs)} pairs"
    print_status(f"{summary}, and {len(held_out_pairs)} held-out pairs" if held_out else summary)
