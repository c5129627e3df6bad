"""Draw the README's example image: two portraits with their predicted landmarks.

Usage: python recipes/example_image.py docs/example.jpg
"""

import sys
import tempfile
from pathlib import Path

from PIL import Image
from samples import get_portrait_paths

from facecli.cli import main

TILE_SIZE = 400
HEAD_BOXES = {"Eileen Collins": (104, 10, 344, 250), "Grace Hopper": (56, 10, 476, 430)}

with tempfile.TemporaryDirectory() as directory:
    montage = Image.new("RGB", (2 * TILE_SIZE, TILE_SIZE))
    for index, (name, path) in enumerate(get_portrait_paths().items()):
        montage.paste(Image.open(path).resize((TILE_SIZE, TILE_SIZE), box=HEAD_BOXES[name]), (index * TILE_SIZE, 0))
    montage.save(montage_path := Path(directory, "both.png"))
    main(
        ["predict-landmarks", str(montage_path), "--draw", f"{directory}/drawn", "-o", f"{directory}/p.csv"],
        standalone_mode=False,
    )
    Image.open(Path(directory, "drawn/both.png")).save(sys.argv[1], quality=88)
