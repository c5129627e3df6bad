"""Copying a video's audio without its metadata: remuxed where the container accepts the codec, else transcoded."""

import logging
import math
from collections.abc import Iterator
from typing import Any

from facecli.anonymization.copy_formats import ContainerFormat
from facecli.core.errors import UnreadableMediaError
from facecli.io.videos import Video

PRIMING_SECONDS = 0.1  # the audio that a decoder needs before time 0
TRANSCODED_SAMPLE_RATE = 48000  # every audio encoder in use supports it
TRANSCODED_LAYOUTS = {1: "mono", 6: "5.1"}  # by channel count; any other count is mixed to stereo
TRANSCODED_BITS_PER_CHANNEL_SECOND = 96000
ID3_HEADER_SIZE = 10
# The packet type and signature, an empty vendor string, a comment count of 0, and the framing bit.
EMPTY_VORBIS_COMMENT_HEADER = b"\x03vorbis" + bytes(8) + b"\x01"

log = logging.getLogger(__name__)

type TimedPacket = tuple[float, Any]  # seconds, and the `av.Packet`


def add_audio_streams(output_container: Any, container_format: ContainerFormat, video: Video) -> Iterator[TimedPacket]:
    """Add the audio streams of `video` to `output_container`, and return their packets, ready to be muxed.

    Subtitle and data streams can contain GPS positions, so they are omitted.
    """
    streams = [stream for stream in video.container.streams.audio if stream.cctx and stream.cctx.sample_rate]
    if len(streams) < len(video.container.streams.audio):
        log.warning("%s: an audio stream with an unknown codec is omitted", video.container.name)
    converters = {
        stream.index: _Remuxer(output_container, stream)
        if container_format.accepts_audio_codec(stream.cctx.codec.canonical_name)
        else _Transcoder(output_container, stream, container_format.audio_encoder)
        for stream in streams
    }

    def iterate_audio_packets() -> Iterator[TimedPacket]:
        for packet in video.iterate_packets(*streams) if streams else ():
            time = video.get_packet_time(packet)
            # Players skip trimmed packets, but their audio can still be extracted.
            is_trimmed = time < -PRIMING_SECONDS or (time > 0 and packet.is_discard)
            if math.isfinite(time) and not is_trimmed:
                yield from ((time, output) for output in converters[packet.stream_index].convert_packet(packet))
        for converter in converters.values():
            yield from ((math.inf, output) for output in converter.flush_packets())

    return iterate_audio_packets()


class _Remuxer:
    """Copies the coded samples of a stream, and nothing else."""

    def __init__(self, output_container: Any, source_stream: Any) -> None:
        self._codec_name = source_stream.cctx.codec.canonical_name
        self._id3_bytes_left = 0
        self._stream = output_container.add_stream_from_template(source_stream, opaque=True)
        self._stream.metadata.clear()
        if self._codec_name == "vorbis":
            self._stream.cctx.extradata = _remove_vorbis_comments(source_stream.cctx.extradata or b"")

    def convert_packet(self, packet: Any) -> list[Any]:
        from av import Packet

        if not (payload := self._remove_in_band_tags(bytes(packet))):
            return []
        output = Packet(payload)  # without side data, in which Matroska stores arbitrary bytes
        output.stream = self._stream
        for name in "time_base", "pts", "dts", "duration", "is_keyframe":
            setattr(output, name, getattr(packet, name))
        if packet.has_sidedata("skip_samples"):
            output.set_sidedata(packet.get_sidedata("skip_samples"))
        return [output]

    def flush_packets(self) -> list[Any]:
        return []

    def _remove_in_band_tags(self, payload: bytes) -> bytes:
        """Return `payload` without a Vorbis header, or without its part of an MP3's ID3v2 tag, which spans packets."""
        if self._codec_name == "vorbis" and payload[0] & 1:
            return b""
        if self._codec_name == "mp3" and not self._id3_bytes_left and payload.startswith(b"ID3"):
            size_digits = reversed(payload[6:ID3_HEADER_SIZE])  # in base 128
            self._id3_bytes_left = ID3_HEADER_SIZE + sum(digit * 128**index for index, digit in enumerate(size_digits))
        tag_size = min(self._id3_bytes_left, len(payload))
        self._id3_bytes_left -= tag_size
        return payload[tag_size:]


class _Transcoder:
    """Decodes a stream and encodes it with `encoder_name`."""

    def __init__(self, output_container: Any, source_stream: Any, encoder_name: str) -> None:
        self._source_stream = source_stream
        layout = TRANSCODED_LAYOUTS.get(source_stream.cctx.layout.nb_channels, "stereo")
        self._stream = output_container.add_stream(encoder_name, TRANSCODED_SAMPLE_RATE, layout=layout)
        self._stream.cctx.bit_rate = TRANSCODED_BITS_PER_CHANNEL_SECOND * self._stream.cctx.layout.nb_channels

    def convert_packet(self, packet: Any) -> list[Any]:
        from av import InvalidDataError

        try:
            frames = self._source_stream.decode(packet)
        except InvalidDataError:  # players also skip a corrupt packet
            return []
        return [output for frame in frames for output in self._stream.encode(frame)]

    def flush_packets(self) -> list[Any]:
        return [*self.convert_packet(None), *self._stream.encode()]


def _remove_vorbis_comments(extradata: bytes) -> bytes:
    """Return `extradata`, the three Xiph-laced Vorbis headers, with an empty comment header."""
    sizes = []  # of the identification header and the comment header; each is a sum that ends with a byte below 255
    offset = 1
    for _ in range(2):
        run_length = len(extradata[offset:]) - len(extradata[offset:].lstrip(b"\xff")) + 1
        sizes.append(sum(extradata[offset : offset + run_length]))
        offset += run_length
    identification_header = extradata[offset : offset + sizes[0]]
    setup_header = extradata[offset + sum(sizes) :]
    if len(identification_header) >= 255 or not setup_header.startswith(b"\x05vorbis"):
        raise UnreadableMediaError("its Vorbis audio headers are corrupt")
    lacing = bytes([2, len(identification_header), len(EMPTY_VORBIS_COMMENT_HEADER)])
    return lacing + identification_header + EMPTY_VORBIS_COMMENT_HEADER + setup_header
