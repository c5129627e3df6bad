"""Face detection, landmarks, embedding, verification, identification and clustering, as commands and from Python."""

import os
from typing import TYPE_CHECKING, Any

from facecli.core.errors import FacecliError

if TYPE_CHECKING:
    from facecli.api import (
        EmbeddedFaces,
        Gallery,
        Verdict,
        cluster_faces,
        detect,
        embed,
        predict_landmarks,
        read,
        verify,
    )

__all__ = [
    "EmbeddedFaces",
    "FacecliError",
    "Gallery",
    "Verdict",
    "cluster_faces",
    "detect",
    "embed",
    "predict_landmarks",
    "read",
    "verify",
]
__version__ = "0.2.0"

# ONNX Runtime reads this switch once, as it loads, so it must be set before the first import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def __getattr__(name: str) -> Any:
    """Import the API lazily, so that `import facecli` and the commands start quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'facecli' has no attribute {name!r}")
    from facecli import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
