"""Calibrate the activation ranges for 8-bit quantization of dlib's network, and measure the residual mean error.

Usage: python recipes/calibrate_dlib.py DATA_DIRECTORY     (with lfw/, its pairsDevTrain.txt, and orl/)
"""

import sys
from pathlib import Path

import numpy as np

from facecli.detection.stage import DetectionStage
from facecli.embedding.importers.dlib_resnet import CALIBRATION, SIZE, build_network
from facecli.embedding.importers.qdq_graph import QdqGraphBuilder
from facecli.embedding.lookup import find_embedder
from facecli.io.images import LazyImage
from facecli.io.pairs import read_pairs
from facecli.runtime import model_registry
from facecli.runtime.onnx_session import OnnxSession


def iterate_aligned_crops(paths):
    """Yield each face in the images at `paths` as an aligned crop of shape (1, SIZE, SIZE, 3)."""
    preprocessing = find_embedder("dlib").preprocessing
    for image in map(LazyImage.read, paths):
        for alignment in preprocessing.compute_alignments(image, DetectionStage().detect_faces(image)):
            yield image.crop(alignment, SIZE)[None]


def main(data_directory):
    pairs = read_pairs(data_directory / "lfw/pairsDevTrain.txt")
    crops = list(
        iterate_aligned_crops([*(pair.first for pair in pairs[::8]), *sorted(data_directory.glob("orl/*/1.pgm"))])
    )
    weights = model_registry.fetch_model(model_registry.load_entries()["dlib"])
    graph = QdqGraphBuilder()
    output, activations = build_network(graph, weights)
    float_session = OnnxSession(graph.serialize(SIZE, [output, *activations]))
    extremes = np.array([[(result.min(), result.max()) for result in float_session(crop)[1:]] for crop in crops])
    # Clip the 5% of crops with the most extreme activations, which gives the others a finer quantization step.
    ranges = np.column_stack([np.quantile(extremes[..., 0], 0.05, axis=0), np.quantile(extremes[..., 1], 0.95, axis=0)])
    graph = QdqGraphBuilder()
    quantized_session = OnnxSession(graph.serialize(SIZE, [build_network(graph, weights, ranges)[0]]))
    errors = np.concatenate([float_session(crop)[0] - quantized_session(crop)[0] for crop in crops])
    np.savez(CALIBRATION, ranges=ranges.astype(np.float32), offset=errors.mean(axis=0))
    print(f"{len(crops)} faces; mean error {np.linalg.norm(errors - errors.mean(axis=0), axis=1).mean():.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
