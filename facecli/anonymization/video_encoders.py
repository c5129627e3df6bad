"""The settings of each video encoder, including the source's HDR mastering metadata."""

import struct
from dataclasses import dataclass
from typing import Any, Self

ENCODER_OPTIONS = {
    "libx264": {"crf": "20", "preset": "veryfast", "bf": "0"},
    "libx265": {"crf": "22", "preset": "superfast", "x265-params": "log-level=none"},
    "libvpx-vp9": {"crf": "28", "b": "0", "deadline": "realtime", "cpu-used": "6", "row-mt": "1"},
    "libsvtav1": {"crf": "28", "preset": "10"},
}


@dataclass(frozen=True)
class _HdrSyntax:
    """How an encoder takes HDR metadata: as two parameters in the value of `option`."""

    option: str
    mastering_display_key: str
    content_light_key: str
    uses_sei_units: bool  # integer multiples of 0.00002 for chromaticity and of 0.0001 cd/m², not decimals


HDR_SYNTAX = {
    "libx264": _HdrSyntax("x264-params", "mastering-display", "cll", uses_sei_units=True),
    "libx265": _HdrSyntax("x265-params", "master-display", "max-cll", uses_sei_units=True),
    "libsvtav1": _HdrSyntax("svtav1-params", "mastering-display", "content-light", uses_sei_units=False),
}


@dataclass(frozen=True)
class HdrMetadata:
    """Static HDR metadata (SMPTE ST 2086 and CTA-861.3), with which a display tone-maps a video."""

    # The x and y of red, green, blue and the white point, then the minimum and maximum luminance in cd/m².
    mastering_display: tuple[float, ...] = ()
    content_light: tuple[int, ...] = ()  # MaxCLL and MaxFALL in cd/m²

    @classmethod
    def from_frame(cls, raw_frame: Any) -> Self:
        """Read the side data of `raw_frame`, where the decoder puts both the container's and the bitstream's values."""
        mastering_display: tuple[float, ...] = ()
        if side_data := raw_frame.side_data.get("MASTERING_DISPLAY_METADATA"):
            integers = struct.unpack_from("20i", side_data)  # `AVMasteringDisplayMetadata`: 10 rationals, 0/1 if unset
            mastering_display = tuple(integers[index] / (integers[index + 1] or 1) for index in range(0, 20, 2))
        light_level = raw_frame.side_data.get("CONTENT_LIGHT_LEVEL")
        return cls(mastering_display, struct.unpack_from("2I", light_level) if light_level else ())

    def __bool__(self) -> bool:
        return bool(self.mastering_display or self.content_light)


def build_encoder_options(encoder_name: str, hdr_metadata: HdrMetadata) -> dict[str, str]:
    """Return the options of `encoder_name`, which must be in `HDR_SYNTAX` unless `hdr_metadata` is empty."""
    options = ENCODER_OPTIONS[encoder_name]
    if not hdr_metadata:
        return options
    syntax = HDR_SYNTAX[encoder_name]
    parameters = [options[syntax.option]] if syntax.option in options else []
    if hdr_metadata.mastering_display:
        description = _format_mastering_display(hdr_metadata.mastering_display, syntax)
        parameters.append(f"{syntax.mastering_display_key}={description}")
    if hdr_metadata.content_light:
        parameters.append("{}={},{}".format(syntax.content_light_key, *hdr_metadata.content_light))
    return options | {syntax.option: ":".join(parameters)}


def _format_mastering_display(values: tuple[float, ...], syntax: _HdrSyntax) -> str:
    scales = [50000] * 8 + [10000] * 2
    texts = [
        str(round(value * scale)) if syntax.uses_sei_units else f"{value:.5f}"
        for value, scale in zip(values, scales, strict=True)
    ]
    return "G({2},{3})B({4},{5})R({0},{1})WP({6},{7})L({9},{8})".format(*texts)
