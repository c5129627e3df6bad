"""Verification of one pair with OpenCV's YuNet and SFace, on OpenCV's default threads.

It is separate from peers.py so that it imports nothing else. Usage: peer_verify.py YUNET SFACE PHOTO PHOTO
"""

import sys

import cv2

detector = cv2.FaceDetectorYN.create(sys.argv[1], "", (320, 320), 0.6)
recognizer = cv2.FaceRecognizerSF.create(sys.argv[2], "")
embeddings = []
for path in sys.argv[3:]:
    image = cv2.imread(path)
    detector.setInputSize(image.shape[1::-1])
    face = detector.detect(image)[1][0]
    embeddings.append(recognizer.feature(recognizer.alignCrop(image, face)).copy())
print(recognizer.match(*embeddings))
