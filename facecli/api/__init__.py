"""The public Python API, which the `facecli` package exports. docs/python.md is its manual.

All functions are thread-safe, and change no process-wide setting.
"""

from facecli.api.functions import cluster_faces, detect, embed, predict_landmarks, read, verify
from facecli.api.gallery import Gallery
from facecli.api.records import EmbeddedFaces
from facecli.recognition.verdict import Verdict

__all__ = [
    "EmbeddedFaces",
    "Gallery",
    "Verdict",
    "cluster_faces",
    "detect",
    "embed",
    "predict_landmarks",
    "read",
    "verify",
]
