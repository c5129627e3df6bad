"""The peer of `serve-faces`: a plain Flask service around OpenCV's YuNet and SFace, with one model pair per core.

Usage: python benchmarks/peer_service.py YUNET SFACE IDENTITY_COUNT
"""

import logging
import os
import queue
import sys

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # avoid BLAS thread oversubscription

import cv2
import numpy as np
from flask import Flask, request
from werkzeug.serving import make_server

COSINE_THRESHOLD = 0.363  # OpenCV's

cv2.setNumThreads(1)
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
logging.getLogger("werkzeug").setLevel(logging.ERROR)
models = queue.SimpleQueue()
for _ in range(os.process_cpu_count()):
    models.put(
        (cv2.FaceDetectorYN.create(sys.argv[1], "", (320, 320), 0.6), cv2.FaceRecognizerSF.create(sys.argv[2], ""))
    )
gallery = np.random.default_rng(0).normal(size=(int(sys.argv[3]), 128)).astype(np.float32)
gallery /= np.linalg.norm(gallery, axis=1, keepdims=True)
app = Flask(__name__)


@app.post("/identify")
def identify_faces():
    image = cv2.imdecode(np.frombuffer(request.files["image"].read(), np.uint8), cv2.IMREAD_COLOR)
    detector, recognizer = pair = models.get()
    try:
        detector.setInputSize(image.shape[1::-1])
        faces = detector.detect(image)[1]
        results = []
        for face in [] if faces is None else faces:
            embedding = recognizer.feature(recognizer.alignCrop(image, face))[0]
            scores = gallery @ (embedding / np.linalg.norm(embedding))
            label = f"id{scores.argmax()}" if scores.max() >= COSINE_THRESHOLD else "unknown"
            results.append({"box": face[:4].tolist(), "label": label, "score": float(scores.max())})
    finally:
        models.put(pair)
    return {"faces": results}


server = make_server("127.0.0.1", 0, app, threaded=True)
print(f"http://127.0.0.1:{server.port}", flush=True)
server.serve_forever()
