from pathlib import Path
from typing import TYPE_CHECKING

import click

from facecli.cli import options
from facecli.cli.base import INPUT, MODEL, command, print_status

if TYPE_CHECKING:
    from facecli.detection.stage import DetectionStage
    from facecli.runtime.batch_runner import BatchRunner


@command("predict-landmarks")
@click.argument("sources", metavar="INPUTS...", nargs=-1, required=True, type=INPUT)
@click.option("--model", type=MODEL, default="face68", help="face5, face68 or a file.")
@options.table_output
@click.option("--kaggle-lookup", type=INPUT, help="Write the contest's submission for this IdLookupTable.csv instead.")
@options.draw
@options.images
@options.videos
@options.add_detector_options(options.expect_face)
@options.add_batch_options(shard=True)
def main(
    sources: tuple[Path, ...],
    model: str,
    output: Path | None,
    kaggle_lookup: Path | None,
    draw: Path | None,
    images: Path | None,
    videos: bool,
    detection_stage: DetectionStage,
    runner: BatchRunner,
) -> None:
    """Predict the landmarks of every face.

    INPUTS are photos (files, directories, lists, a faces CSV), or one npz, LMDB or Kaggle CSV.

    \b
      predict-landmarks portrait.jpg --draw drawn/
      predict-landmarks test.csv --model keypoints.h5 --kaggle-lookup IdLookupTable.csv -o submission.csv
    """
    from facecli.io.datasets.kaggle import is_keypoints, write_submission
    from facecli.io.faces_csv import read_faces, write_faces
    from facecli.io.media_lists import collect_media
    from facecli.landmarks.dataset import is_dataset, open_dataset, parse_image_id
    from facecli.landmarks.predictor import LandmarkStage
    from facecli.runtime.result_cache import open_resume_cache
    from facecli.tracking.stage import TrackingStage
    from facecli.visualization.result_images import ResultImageWriter, draw_predictions

    if len(sources) > 1 and any(map(is_dataset, sources)):
        raise click.UsageError("give an npz, LMDB or Kaggle CSV alone")
    if kaggle_lookup and not is_keypoints(sources[0]):
        raise click.UsageError("--kaggle-lookup needs Kaggle's test.csv, or the npz made from it")
    landmark_stage = LandmarkStage(model)
    predictor = landmark_stage.load(runner.device)
    if not is_dataset(sources[0]):
        items = collect_media(sources, images, videos=videos)
        image_writer = ResultImageWriter(sources, items, runner, draw=draw)
        with open_resume_cache(output, lambda path: read_faces(path, images)) as cache:
            predictions = runner.run(
                [detection_stage, landmark_stage],
                runner.select_shard(items),
                cache,
                TrackingStage(detection_stage, extra_stages=[landmark_stage]),
            )
            write_faces(output, image_writer.write_images(predictions), images, predictor.scheme.landmark_count)
        print_status(runner.format_summary())
        return
    options.reject_options(options.DETECTOR_OPTION_NAMES, "to samples that are already cropped")
    dataset = open_dataset(sources[0])
    sample_items = runner.select_shard(list(predictor.predict_dataset(dataset)))
    if kaggle_lookup:
        write_submission(
            output, kaggle_lookup, {int(parse_image_id(item.path)): item.detections.points[0] for item in sample_items}
        )
    else:
        write_faces(output, sample_items, images, predictor.scheme.landmark_count)
    if draw:
        draw_predictions(draw, dataset, predictor)
    print_status(f"{len(sample_items)} faces processed")
