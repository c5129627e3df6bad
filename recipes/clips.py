"""Writing videos from pixels, for the tests and the benchmarks."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image

TICKS_PER_SECOND = 9000


def write_clip(
    path,
    frames,
    times=None,
    codec="libx264",
    pixel_format="yuv420p",
    rotation=0,
    has_audio=False,
    gop_size=25,
    **open_options,
):
    """Encode the RGB `frames`, at `times` seconds or else 25 fps, to `path`, and return `path`.

    Players rotate the frames counterclockwise by `rotation` degrees.
    """
    with av.open(path, "w", **open_options) as container:
        options = {
            "libx264": {"preset": "veryfast"},
            "libx265": {"x265-params": "log-level=none", "preset": "ultrafast", "crf": "18"},
        }
        stream = container.add_stream(codec, 25, options.get(codec, {"b": "2M"}))
        stream.cctx.pix_fmt = pixel_format
        stream.cctx.gop_size = gop_size
        if times is not None:
            stream.cctx.time_base = Fraction(1, TICKS_PER_SECOND)
        if rotation:
            stream.set_display_rotation(rotation)
        audio = has_audio and container.add_stream("aac", 16000, layout="mono")
        container.metadata["location"] = "+48.8584+002.2945/"
        for index, rgb in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb))
            frame.pts = index if times is None else round(times[index] * TICKS_PER_SECOND)
            if not index:
                stream.cctx.width, stream.cctx.height = frame.width, frame.height
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            tone = av.AudioFrame.from_ndarray(np.sin(np.arange(640 * index, dtype=np.float32))[None], "fltp", "mono")
            tone.sample_rate = 16000
            tone.pts = 0
            container.mux([*audio.encode(tone), *audio.encode()])
    return path


def compose_frame(background, *overlays):
    """Return a copy of `background` with each (image, center) of `overlays` pasted on it, in order."""
    canvas = Image.fromarray(background)
    for image, (x, y) in overlays:
        canvas.paste(image, (round(x - image.width / 2), round(y - image.height / 2)))
    return np.asarray(canvas)
