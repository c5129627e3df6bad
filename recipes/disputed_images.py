"""Mine hard examples: keep a teacher's faces in the images on which a student detector disagrees with it.

Most confident detections of the student alone are faces too, so they count as neither face nor background.

Usage: python recipes/disputed_images.py TEACHER.csv STUDENT.csv DISPUTED.csv
"""

import sys
from pathlib import Path

import numpy as np

from facecli.core.iou_and_nms import compute_iou
from facecli.core.records import Faces, MediaItem
from facecli.io.faces_csv import read_faces, write_faces
from facecli.io.paths import get_path_key
from facecli.training.data.detector_dataset import MIN_LABEL_CONFIDENCE, MIN_UPSCALED_FACE_SIZE

MATCH_IOU_THRESHOLD = 0.3
MIN_STUDENT_CONFIDENCE = 0.85


def select_disputed_images(teacher_path, student_path):
    """Yield the images in which the student has an unmatched detection, or low confidence in a teacher's face."""
    student_faces_by_path = {get_path_key(item.path): item.detections for item in read_faces(student_path)}
    for item in read_faces(teacher_path):
        teacher_faces = item.detections
        student_faces = student_faces_by_path[get_path_key(item.path)]
        matches = compute_iou(teacher_faces.box, student_faces.box) > MATCH_IOU_THRESHOLD
        is_missed = (matches * student_faces.prob).max(axis=1, initial=0) < MIN_STUDENT_CONFIDENCE
        is_trainable = (teacher_faces.prob >= MIN_LABEL_CONFIDENCE) & (teacher_faces.size >= MIN_UPSCALED_FACE_SIZE)
        unmatched = student_faces[~matches.any(axis=0)]
        if unmatched or (is_missed & is_trainable).any():
            ignored = unmatched[unmatched.prob >= MIN_LABEL_CONFIDENCE]
            faces = Faces.concat([teacher_faces, ignored.replace_columns(prob=ignored.prob / 2)])
            yield MediaItem(item.path, faces=faces.replace_columns(number=np.arange(len(faces))))


if __name__ == "__main__":
    teacher_path, student_path, output_path = map(Path, sys.argv[1:])
    write_faces(output_path, select_disputed_images(teacher_path, student_path))
