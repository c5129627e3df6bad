"""The peer tools, each as a complete, idiomatic program on two processes. NAME selects the function `run_NAME`.

Usage: python benchmarks/peers.py NAME ARGUMENTS...
"""

import csv
import os
import sys
import time
from functools import cache, partial
from multiprocessing import Pool
from pathlib import Path


def map_images(function, list_path):
    """Apply `function` to each path in the file `list_path`, and return the paths and the results."""
    paths = Path(list_path).read_text().splitlines()
    if len(paths) == 1:
        return paths, [function(paths[0])]
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # avoid BLAS thread oversubscription
    with Pool(2) as pool:
        return paths, pool.map(function, paths, chunksize=8)


def write_boxes(output, paths, detections):
    with open(output, "w", newline="") as file:
        rows = (
            [path, x, y, x + w, y + h, prob]
            for path, faces in zip(paths, detections, strict=True)
            for x, y, w, h, prob in faces
            if w > 0 < h
        )
        csv.writer(file).writerows([["path", "min_x", "min_y", "max_x", "max_y", "prob"], *rows])


def read_downscaled(path, max_size):
    import cv2

    return downscale_image(cv2.imread(path), max_size)


def downscale_image(image, max_size):
    import cv2

    cv2.setNumThreads(1)
    scale = max_size / max(image.shape)
    return cv2.resize(image, None, fx=scale, fy=scale) if scale < 1 else image


@cache
def load_opencv_model(kind, path):
    import cv2

    return (
        cv2.FaceDetectorYN.create(path, "", (320, 320), 0.6)
        if kind == "detector"
        else cv2.FaceRecognizerSF.create(path, "")
    )


def detect_with_yunet(model, image):
    detector = load_opencv_model("detector", model)
    detector.setInputSize(image.shape[1::-1])
    faces = detector.detect(image)[1]
    return [] if faces is None else faces


def _detect_image_with_opencv(model, path):
    return [[*face[:4], face[-1]] for face in detect_with_yunet(model, read_downscaled(path, 10**6))]


def run_opencv_detect(list_path, model, output):
    write_boxes(output, *map_images(partial(_detect_image_with_opencv, model), list_path))


def _embed_image_with_opencv(detector, embedder, path):
    return _embed_pixels_with_opencv(detector, embedder, read_downscaled(path, 1024))


def _embed_pixels_with_opencv(detector, embedder, image):
    recognizer = load_opencv_model("embedder", embedder)
    return [
        recognizer.feature(recognizer.alignCrop(image, face))[0].copy() for face in detect_with_yunet(detector, image)
    ]


def save_outputs(outputs_per_image):
    import numpy as np

    np.save("peer.npy", [output for outputs in outputs_per_image for output in outputs])


def run_opencv_embed(list_path, detector, embedder):
    save_outputs(map_images(partial(_embed_image_with_opencv, detector, embedder), list_path)[1])


def _embed_frames_with_opencv(video, detector, embedder, half_index):
    import cv2

    cv2.setNumThreads(1)
    capture = cv2.VideoCapture(video)
    recognizer = load_opencv_model("embedder", embedder)
    embeddings = []
    frame_count = -(-int(capture.get(cv2.CAP_PROP_FRAME_COUNT)) // 2)
    capture.set(cv2.CAP_PROP_POS_FRAMES, half_index * frame_count)
    for _ in range(frame_count):
        has_frame, image = capture.read()
        faces = detect_with_yunet(detector, image) if has_frame else []
        embeddings += [recognizer.feature(recognizer.alignCrop(image, face))[0].copy() for face in faces]
    return embeddings


def run_opencv_video(video, detector, embedder):
    """Embed the faces of every frame, with half of the video in each process."""
    with Pool(2) as pool:
        save_outputs(pool.map(partial(_embed_frames_with_opencv, video, detector, embedder), range(2)))


@cache
def load_float_session(path):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def _embed_image_with_onnx_runtime(detector, aligner, embedder, path):
    image = read_downscaled(path, 1024)
    crops = (
        load_opencv_model("embedder", aligner).alignCrop(image, face) for face in detect_with_yunet(detector, image)
    )
    return [load_float_session(embedder).run(None, {"pixels": crop[None, ..., ::-1].copy()})[0][0] for crop in crops]


def run_onnx_runtime_embed(list_path, detector, aligner, embedder):
    """Embed with OpenCV's YuNet and alignment, and the float network `embedder` on ONNX Runtime."""
    save_outputs(map_images(partial(_embed_image_with_onnx_runtime, detector, aligner, embedder), list_path)[1])


def run_face_recognition_warm(list_path):
    """Print the median seconds that one array takes in a warm process."""
    import face_recognition

    print(measure_median_latency(face_recognition.face_encodings, list_path))


def run_opencv_warm(list_path, detector, embedder):
    import cv2

    def embed_pixels(pixels):
        image = cv2.cvtColor(downscale_image(pixels, 1024), cv2.COLOR_RGB2BGR)
        return _embed_pixels_with_opencv(detector, embedder, image)

    print(measure_median_latency(embed_pixels, list_path))


def run_facecli_warm(list_path):
    import facecli

    print(measure_median_latency(facecli.embed, list_path))


def measure_median_latency(embed, list_path):
    import numpy as np
    from PIL import Image

    seconds = []
    for path in Path(list_path).read_text().splitlines():
        pixels = np.array(Image.open(path).convert("RGB"))
        start = time.perf_counter()
        embed(pixels)
        seconds.append(time.perf_counter() - start)
    return np.median(seconds[1:])


def _embed_image_with_face_recognition(path):
    import face_recognition

    return face_recognition.face_encodings(face_recognition.load_image_file(path))


def run_face_recognition(list_path):
    save_outputs(map_images(_embed_image_with_face_recognition, list_path)[1])


@cache
def load_dlib_models():
    import dlib
    import face_recognition_models

    return dlib.get_frontal_face_detector(), dlib.shape_predictor(
        face_recognition_models.pose_predictor_model_location()
    )


def _predict_landmarks_with_dlib(path):
    import numpy as np
    from PIL import Image

    image = Image.open(path).convert("RGB")
    image.thumbnail((1024, 1024), Image.BILINEAR)
    pixels = np.array(image)
    detector, predictor = load_dlib_models()
    return [[(point.x, point.y) for point in predictor(pixels, box).parts()] for box in detector(pixels, 0)]


def run_dlib_landmarks(list_path):
    save_outputs(map_images(_predict_landmarks_with_dlib, list_path)[1])


@cache
def load_mtcnn():
    import tensorflow as tf
    from mtcnn import MTCNN

    tf.config.threading.set_intra_op_parallelism_threads(1)
    return MTCNN()


def _detect_image_with_mtcnn(path):
    return [
        [*face["box"], face["confidence"]]
        for face in load_mtcnn().detect_faces(read_downscaled(path, 10**6)[..., ::-1])
    ]


def run_mtcnn_package(list_path, output):
    write_boxes(output, *map_images(_detect_image_with_mtcnn, list_path))


def run_scipy_cluster(path):
    """Cluster by average linkage, with distances from one matrix product, which is far faster than `pdist`."""
    import h5py
    import numpy as np
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import squareform

    with h5py.File(path) as file:
        embeddings = file["embedding"][:]
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    distances = squareform((1 - embeddings @ embeddings.T).clip(0), checks=False)
    np.save("peer.npy", fcluster(linkage(distances, "average"), 0.67, "distance"))


def run_pandas_keypoints(path):
    import numpy as np
    import pandas as pd

    frame = pd.read_csv(path)
    images = np.stack([np.array(text.split(), np.uint8) for text in frame.pop("Image")])
    np.savez("peer.npz", image=images, keypoints=frame.to_numpy())


def run_opencv_lmdb(list_path, size):
    import cv2
    import lmdb
    import numpy as np

    size = int(size)
    sample_count = 0
    pixel_sum = np.zeros((size, size, 3))
    with lmdb.open("peer.lmdb", 2**34) as store, store.begin(write=True) as transaction:
        for line in Path(list_path).read_text().splitlines():
            name, left, right, top, bottom, *numbers = line.split()
            image = cv2.imread(str(Path(list_path).parent / name.replace("\\", "/")))
            center = ((int(left) + int(right)) / 2, (int(top) + int(bottom)) / 2)
            landmarks = np.reshape(numbers, (-1, 2)).astype(float)
            for angle in 0, -15, 15:
                transform = cv2.getRotationMatrix2D(center, angle, size / 1.7 / (int(right) - int(left)))
                transform[:, 2] += size / 2 - np.array(center)
                crop = cv2.warpAffine(image, transform, (size, size))
                crop_landmarks = (landmarks @ transform[:, :2].T + transform[:, 2]) / size
                for pixels, labels in (
                    (crop, crop_landmarks),
                    (cv2.flip(crop, 1), abs(crop_landmarks[[1, 0, 2, 4, 3]] - (1, 0))),
                ):
                    pixel_sum += pixels
                    transaction.put(
                        b"%08d" % sample_count, labels.tobytes() + cv2.imencode(".jpg", pixels)[1].tobytes()
                    )
                    sample_count += 1
        transaction.put(b"mean", (pixel_sum / sample_count).tobytes())


if __name__ == "__main__":
    globals()[f"run_{sys.argv[1]}"](*sys.argv[2:])
