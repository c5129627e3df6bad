"""Process-wide settings. Commands and their workers apply them; the Python API never does."""

import csv
import warnings

import cv2
import numpy as np
from PIL import Image

from facecli.io.image_decoding import MAX_PIXELS
from facecli.io.tables import MAX_LINE_LENGTH


def configure_process() -> None:
    cv2.setNumThreads(1)  # each worker has one core
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow warns at this size, and raises at twice this size
    csv.field_size_limit(MAX_LINE_LENGTH)
    warnings.filterwarnings("ignore", module=r"PIL\.")
    # Freeing a block this large raises glibc's mmap threshold, so image buffers are reused and not mapped each time.
    np.empty(31 * 2**20, np.uint8)
