"""The minimum face quality for verification, identification and clustering."""

import numpy as np

from facecli.core.records import Array, Faces

MIN_QUALITY = 0.2  # a face below it is not verified, identified, clustered or enrolled


def passes_quality_threshold(faces: Faces, min_quality: float | None = None) -> Array:
    """Return the mask of `faces` with a nonzero embedding and a quality that is NaN or at least `min_quality`."""
    is_low_quality = faces.quality < np.float32(MIN_QUALITY if min_quality is None else min_quality)
    is_nonzero = faces.embedding[:, :1].any(axis=1)  # this decides nearly every row, without reading the whole matrix
    is_nonzero[~is_nonzero] = faces.embedding[~is_nonzero].any(axis=1)
    return ~is_low_quality & is_nonzero
