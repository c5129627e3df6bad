"""The kinds of file that commands write or must not replace."""

from enum import Enum


class FileKind(Enum):
    """Each value is the kind's description in error messages."""

    TABLE = "a table"
    LABELS = "a labels file"
    EMBEDDINGS = "an embeddings file"
    DETECTOR = "a detector"
    LANDMARK_MODEL = "a landmark model"
    EMBEDDER = "an embedder"
    CLASSIFIER = "a classifier"
    VERIFIER = "a verifier"
    WINDOWS = "a file of detector windows"
    KEYPOINTS = "a keypoints file"
    SAMPLE_STORE = "an LMDB of landmark samples"
    TRAINING_LOG = "a training log"
    METRICS = "a metrics file"
    PLOT = "a plot"
    CONTACT_SHEET = "a contact sheet"
    REVIEW_PAGE = "a review page"
    DIRECTORY = "an output directory"
    MEDIA = "a photo or a video"
    OTHER = "a file in another format or from another program"
