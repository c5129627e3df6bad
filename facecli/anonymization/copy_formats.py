"""The file format and the name of a copy. Both are the original's, unless that format cannot be written."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from facecli.io.directory_scan import RAW_SUFFIXES

JPEG_COPY_SUFFIXES = {*RAW_SUFFIXES, ".jxl"}
MP4_COPY_SUFFIXES = {".dv"}


@dataclass(frozen=True)
class ContainerFormat:
    """A video container, with the codecs that players accept in it. All names are FFmpeg's."""

    muxer: str
    audio_codec_patterns: tuple[str, ...]  # the audio codecs that are remuxed
    audio_encoder: str  # for every other audio codec
    sdr_encoder: str = "libx264"
    hdr_encoder: str = "libx264"  # for 10-bit video, and video with HDR mastering metadata
    encoder_options: dict[str, str] = field(default_factory=dict)
    muxer_options: dict[str, str] = field(default_factory=dict)

    def accepts_audio_codec(self, codec_name: str) -> bool:
        return any(fnmatchcase(codec_name, pattern) for pattern in self.audio_codec_patterns)


COMMON_AUDIO = "aac", "mp3", "mp2", "ac3", "eac3", "dts"
LINEAR_PCM = "pcm_s16?e", "pcm_s24?e", "pcm_s32?e"
G711 = "pcm_alaw", "pcm_mulaw"
# With the index at the start of the file, a browser can play a video before its download completes.
FAST_START = {"movflags": "+faststart"}

MP4 = ContainerFormat(
    "mp4", (*COMMON_AUDIO, *LINEAR_PCM, "opus", "flac", "alac"), "aac", hdr_encoder="libx265", muxer_options=FAST_START
)
MOV = ContainerFormat(
    "mov", (*COMMON_AUDIO, *LINEAR_PCM, *G711, "pcm_u8", "alac"), "aac", hdr_encoder="libx265", muxer_options=FAST_START
)
MATROSKA = ContainerFormat(
    "matroska", (*COMMON_AUDIO, *LINEAR_PCM, "opus", "vorbis", "flac", "alac", "truehd"), "aac", hdr_encoder="libx265"
)
WEBM = ContainerFormat("webm", ("opus", "vorbis"), "libopus", "libvpx-vp9", "libsvtav1")
THREE_GP = ContainerFormat("3gp", ("aac", "amr_?b"), "aac", muxer_options=FAST_START)

# These suffixes decide the container, so that a file with a wrong suffix gets a copy that matches its name.
CONTAINERS_BY_SUFFIX = {
    ".mp4": MP4,
    ".m4v": MP4,
    ".mov": MOV,
    ".qt": MOV,
    ".mkv": MATROSKA,
    ".webm": WEBM,
    ".3gp": THREE_GP,
    ".3gpp": THREE_GP,
}
# The other containers cannot store every rotation and frame timing, so they are used only for their own content.
CONTAINERS_BY_DEMUXER = {
    "matroska": MATROSKA,
    "avi": ContainerFormat("avi", (*COMMON_AUDIO, *G711, "pcm_s??le", "pcm_u8"), "ac3"),
    # In a program stream, small frames share one timestamp, so the bitstream must declare their duration.
    "mpeg": ContainerFormat("vob", ("mp2", "mp3", "ac3", "dts"), "ac3", encoder_options={"x264-params": "force-cfr=1"}),
    "mpegts": ContainerFormat("mpegts", (*COMMON_AUDIO, "opus"), "aac", hdr_encoder="libx265"),
    "mxf": ContainerFormat("mxf", ("pcm_s16le", "pcm_s24le"), "pcm_s24le"),
    "asf": ContainerFormat("asf", ("wmav?", "wmapro", "mp3"), "ac3"),
    "flv": ContainerFormat("flv", ("aac", "mp3"), "aac"),
}


def select_container_format(source_path: str, demuxer_names: str) -> ContainerFormat:
    """Return the container for the copy of `source_path`. `demuxer_names` is FFmpeg's comma-separated format name."""
    by_content = CONTAINERS_BY_DEMUXER.get(demuxer_names.partition(",")[0], MP4)
    return CONTAINERS_BY_SUFFIX.get(_get_suffix(get_copy_name(source_path)), by_content)


def has_jpeg_copy(source_path: str) -> bool:
    """Return whether `source_path` is in an image format that is only read, so that its copy is a JPEG."""
    return _get_suffix(source_path) in JPEG_COPY_SUFFIXES


def assign_copy_names(names: Sequence[str]) -> list[str]:
    """Return `get_copy_name` of each of `names`. An appended suffix is repeated while another input has the result."""
    used_keys = {name.casefold() for name in names}
    copy_names = []
    for name in names:
        copy_name = get_copy_name(name)
        while copy_name != name and copy_name.casefold() in used_keys:
            copy_name += _get_suffix(copy_name)
        copy_names.append(copy_name)
    return copy_names


def get_copy_name(name: str) -> str:
    """Return the name of the copy of `name`. A new suffix is appended, so `a.nef` never collides with `a.jpg`."""
    if has_jpeg_copy(name):
        return f"{name}.jpg"
    return f"{name}.mp4" if _get_suffix(name) in MP4_COPY_SUFFIXES else name


def _get_suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()
