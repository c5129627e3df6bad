"""Builders of RAW and JPEG XL files."""

import io

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image

# The transposition that gives the stored pixels of an upright image with each EXIF orientation.
STORING_TRANSPOSITIONS = {3: Image.Transpose.ROTATE_180, 6: Image.Transpose.ROTATE_90, 8: Image.Transpose.ROTATE_270}
XYZ_TO_SRGB = (3240, -1537, -499, -969, 1876, 42, 56, -204, 1057)  # in thousandths


def encode_jpeg(image, **options):
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=92, **options)
    return stream.getvalue()


def make_exif(time, orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = time
    return exif


def to_stored_image(image, orientation):
    return image.transpose(STORING_TRANSPOSITIONS[orientation]) if orientation > 1 else image


def write_dng(path, image, preview=None, orientation=1, time="2021:07:04 12:30:05"):
    """Write a DNG with a thumbnail, a Bayer mosaic of the upright `image`, and `preview` as a JPEG if it is given."""
    image = to_stored_image(image, orientation)
    linear = (np.asarray(image) / 255) ** 2.2 * 4095
    rows, columns = np.indices(linear.shape[:2])
    mosaic = linear[rows, columns, rows % 2 + columns % 2].astype(np.uint16)
    main_tags = [
        (271, "s", 0, "Test"),  # Make
        (272, "s", 0, "Camera"),  # Model
        (274, "H", 1, orientation),
        (36867, "s", 0, time),  # DateTimeOriginal
        (50706, "B", 4, (1, 4, 0, 0)),  # DNGVersion
        (50721, "2i", 9, [part for value in XYZ_TO_SRGB for part in (value, 1000)]),  # ColorMatrix1
        (50728, "2I", 3, (1,) * 6),  # AsShotNeutral
    ]
    sensor_tags = [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2)), (50717, "H", 1, 4095)]  # RGGB, WhiteLevel
    with tifffile.TiffWriter(path) as file:
        thumbnail = np.asarray(image.resize((160, 120)))
        file.write(thumbnail, subfiletype=1, subifds=2 if preview else 1, extratags=main_tags, metadata=None)
        file.write(mosaic, photometric="cfa", extratags=sensor_tags, metadata=None)
        if preview:
            pixels = np.asarray(to_stored_image(preview, orientation))
            file.write(pixels, subfiletype=1, compression="jpeg", rowsperstrip=len(pixels), metadata=None)
    return path


def write_unsupported_raw(path, preview, orientation=1):
    """Write a file in the layout of a NEF, with a thumbnail and a JPEG `preview`, but no sensor data for LibRaw."""
    with tifffile.TiffWriter(path) as file:
        tags = [(274, "H", 1, orientation)]
        file.write(np.asarray(preview.resize((160, 120))), subfiletype=1, subifds=1, extratags=tags)
        pixels = np.asarray(to_stored_image(preview, orientation))
        file.write(pixels, subfiletype=1, compression="jpeg", rowsperstrip=len(pixels))
    return path


def encode_jpeg_xl(image, time, orientation=1):
    """Return the upright `image` as a recompressed JPEG, whose EXIF is in a Brotli-compressed box."""
    jpeg = encode_jpeg(to_stored_image(image, orientation), exif=make_exif(time, orientation))
    return bytes(imagecodecs.jpegxl_encode_jpeg(jpeg))
