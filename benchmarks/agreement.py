"""Agreement of the YuNet and ONNX embedder implementations with OpenCV's, and of int8 with float inference."""

import cv2
from harness import DATA, OPENCV_MODELS, embed_and_load, list_images, print_metrics, write_path_list

from facecli.core.records import Faces
from facecli.detection.stage import DetectionStage
from facecli.embedding.stage import EmbeddingStage
from facecli.io.images import LazyImage
from facecli.recognition.similarity import compute_pair_scores, l2_normalize

IMAGE_PATHS = list_images(DATA / "lfw")[::130]
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)


def detect_main_face_with_opencv(model, path):
    """Return the BGR image at `path` (250×250), and the `FaceDetectorYN` row whose nose is nearest its center."""
    image = cv2.imread(str(path))
    faces = cv2.FaceDetectorYN.create(str(model), "", image.shape[1::-1], 0.6).detect(image)[1]
    return image, min(faces, key=lambda face: abs(face[8:10] - 125).sum())


for name in "yunet_n", "yunet_s":  # the second has a fixed input size, like the published file
    opencv_model = DATA / f"models/{name}_dynamic.onnx"
    facecli_model = DATA / f"models/{name}_640_640.onnx" if name == "yunet_s" else opencv_model
    landmark_differences = [
        abs(
            DetectionStage(str(facecli_model)).detect_faces(LazyImage.read(path)).points[0].ravel()
            - detect_main_face_with_opencv(opencv_model, path)[1][4:14]
        ).max()
        for path in IMAGE_PATHS
    ]
    print_metrics(facecli_model.name, {"largest difference of a landmark in px": float(max(landmark_differences))})

yunet_path, sface_path = OPENCV_MODELS
recognizer = cv2.FaceRecognizerSF.create(str(sface_path), "")
stage = EmbeddingStage(str(sface_path))
cosines = []
for path in IMAGE_PATHS:
    image, face = detect_main_face_with_opencv(yunet_path, path)
    faces = Faces.of([0, 0, 1, 1], points=face[4:14].reshape(1, 5, 2))
    embedding = stage([LazyImage.read(path)], [faces], "cpu")[0].embedding[0]
    expected = recognizer.feature(recognizer.alignCrop(image, face))[0]
    cosines.append(float(l2_normalize(embedding) @ l2_normalize(expected)))
print_metrics("FaceRecognizerSF", {"lowest cosine": min(cosines)})

for name in "faceid-large", "faceid-small", "faceid", "dlib":
    quantized, exact = (
        embed_and_load(file, write_path_list("photos.txt", IMAGE_PATHS), "--embedder", name, *options)
        for file, options in (("a.h5", []), ("b.h5", ["--exact"]))
    )
    scores = compute_pair_scores(exact.spec, quantized.faces.embedding, exact.faces.embedding)
    print_metrics(
        f"{name} in integers against floats", {"mean score": float(scores.mean()), "lowest": float(scores.min())}
    )
