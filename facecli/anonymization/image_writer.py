"""Encoding a copy of an image from modified pixels. Only the metadata that is named here reaches the copy."""

import io
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageCms, JpegImagePlugin, PngImagePlugin, TiffImagePlugin

from facecli.anonymization import avif, color_metadata
from facecli.anonymization.attribution import ImageAttribution
from facecli.anonymization.copy_formats import has_jpeg_copy
from facecli.core.records import Array
from facecli.io.image_decoding import open_image, to_upright_pixels, translate_decode_errors
from facecli.io.images import LazyImage

LOSSY_QUALITY = 90  # for lossy formats, except that a JPEG keeps its quantization tables
GRAYSCALE_MODES = "1", "L", "LA", "I", "I;16", "I;16B", "F"
FORMATS_WITH_GRAYSCALE = "JPEG", "PNG", "TIFF", "PPM", "BMP", "GIF", "JPEG2000"
OUTPUT_FORMATS = *FORMATS_WITH_GRAYSCALE, "WEBP", "AVIF", "HEIF"


def decode_for_copy(image: LazyImage) -> Array:
    """Return the writable, upright H×W×3 RGB pixels of `image`: uint16 for 10-bit HEIC and HDR AVIF, else uint8."""
    with translate_decode_errors():
        source = open_image(image.content)
        if source.format == "HEIF" and source.mode == "RGB" and source.info["bit_depth"] > 8:
            import pillow_heif

            heif_file = pillow_heif.open_heif(image.content, convert_hdr_to_8bit=False)
            return np.array(heif_file)  # PQ and HLG would show banding in 8 bits
        if source.format == "AVIF" and source.mode == "RGB" and avif.is_hdr(image.content):
            return avif.decode_hdr(source, image.content)
        if source.mode == "CMYK" and (profile := source.info.get("icc_profile")):
            with suppress(ImageCms.PyCMSError, OSError):  # an invalid profile, or a truncated file
                transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB")
                converted = transform.apply(source)
                converted.info = source.info  # has the orientation
                return to_upright_pixels(converted).copy()
    return image.decode_at_scale()[0].copy()


def encode_image_copy(original: bytes, pixels: Array, source_path: str, *, keep_attribution: bool = False) -> bytes:
    """Encode `pixels`, from `decode_for_copy`, in the format and the color space of the file content `original`.

    The suffix of `source_path` selects JPEG for the formats that are only read. With `keep_attribution`, the copy has
    the author and the copyright notice of `original`.
    """
    with translate_decode_errors():
        source = open_image(original)
        output_format = _select_output_format(source, source_path)
        mode = "L" if source.mode in GRAYSCALE_MODES and output_format in FORMATS_WITH_GRAYSCALE else "RGB"
        options: dict[str, Any] = {"quality": LOSSY_QUALITY}
        if profile := color_metadata.get_icc_profile(source, mode):
            options["icc_profile"] = profile
        exif = color_metadata.build_color_exif(source) if output_format == "JPEG" else Image.Exif()
        if keep_attribution and (attribution := ImageAttribution.from_image(source)):
            exif.update(attribution.build_exif_tags())
            options["xmp"] = attribution.build_xmp()
        if exif:
            options["exif"] = exif.tobytes()
        if output_format == "HEIF":
            return _encode_heif(pixels, options | color_metadata.get_heif_color_options(source))
        if output_format == "AVIF":
            visible_pixels = avif.crop_to_clean_aperture(pixels, source, original)
            return _encode_avif(visible_pixels, avif.read_cicp(original), options)
        image = Image.fromarray(pixels)
        image = image.convert("L") if mode == "L" else image
        match output_format:
            case "JPEG":
                return _encode_jpeg(image, source, options)
            case "PNG":
                return color_metadata.copy_png_color_chunks(original, _encode_png(image, options))
            case "TIFF":
                return _encode_tiff(image, exif, options)
        return _encode_with_pillow(image, output_format, options)


def _select_output_format(source: Image.Image, source_path: str) -> str:
    source_format = source.format or "TIFF"  # a float TIFF is not opened by Pillow, so it has no format
    return source_format if source_format in OUTPUT_FORMATS and not has_jpeg_copy(source_path) else "JPEG"


def _encode_jpeg(image: Image.Image, source: Image.Image, options: dict[str, Any]) -> bytes:
    if isinstance(source, JpegImagePlugin.JpegImageFile):
        subsampling = JpegImagePlugin.get_sampling(source)
        options = options | {"quality": -1, "qtables": source.quantization, "subsampling": subsampling}
    return _encode_with_pillow(image, "JPEG", options)


def _encode_png(image: Image.Image, options: dict[str, Any]) -> bytes:
    chunks = PngImagePlugin.PngInfo()
    if "xmp" in options:
        chunks.add_itxt("XML:com.adobe.xmp", options["xmp"].decode())
    return _encode_with_pillow(image, "PNG", options | {"pnginfo": chunks})


def _encode_tiff(image: Image.Image, exif: Image.Exif, options: dict[str, Any]) -> bytes:
    tags = dict(exif) | ({TiffImagePlugin.XMP: options["xmp"]} if "xmp" in options else {})
    tiff_options = {"compression": "tiff_deflate", "tiffinfo": tags, "icc_profile": options.get("icc_profile")}
    return _encode_with_pillow(image, "TIFF", tiff_options)


def _encode_avif(pixels: Array, cicp: avif.Cicp | None, options: dict[str, Any]) -> bytes:
    if pixels.dtype == np.uint16:
        content = avif.encode_hdr(pixels, options["quality"], options.get("exif", b""), options.get("xmp", b""))
    else:
        content = _encode_with_pillow(Image.fromarray(pixels), "AVIF", options | {"speed": avif.ENCODER_SPEED})
    return avif.replace_cicp(content, cicp) if cicp and b"colrnclx" in content else content


def _encode_heif(pixels: Array, options: dict[str, Any]) -> bytes:
    import pillow_heif

    stream = io.BytesIO()
    mode = "RGB;16" if pixels.dtype == np.uint16 else "RGB"
    pillow_heif.from_bytes(mode, (pixels.shape[1], pixels.shape[0]), pixels.tobytes()).save(stream, **options)
    return stream.getvalue()


def _encode_with_pillow(image: Image.Image, output_format: str, options: dict[str, Any]) -> bytes:
    stream = io.BytesIO()
    image.save(stream, output_format, **options)
    return stream.getvalue()
