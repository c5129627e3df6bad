"""Read the tensors of a PyTorch state dict without PyTorch.

The file is a zip archive with one member for each storage, and a pickle that describes the tensors. The pickle is never
loaded: its opcodes are only scanned for literals, so the file cannot run code.
"""

import math
import pickletools
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from facecli.core.records import Array


def read_state_dict(path: Path) -> dict[str, Array]:
    """Return each tensor by name. The file's checksum is known, so all are contiguous float32 tensors."""
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        return {
            name: np.frombuffer(archive.read(f"{root}/data/{storage_key}"), "<f4", math.prod(shape)).reshape(shape)
            for name, storage_key, shape in _scan_tensors(archive.read(f"{root}/data.pkl"))
        }


def _scan_tensors(description: bytes) -> Iterator[tuple[str, str, list[int]]]:
    """Yield each tensor's name, storage key and shape.

    A tensor's opcodes are: its name and its storage key among other strings, BINPERSID, then the integers of its
    storage offset, shape and strides, and NEWFALSE for `requires_grad`.
    """
    strings: list[str] = []
    integers: list[int] = []
    for opcode, argument, _ in pickletools.genops(description):
        if opcode.name == "BINUNICODE":
            strings.append(str(argument))
        elif opcode.name == "BINPERSID":
            integers.clear()
        elif isinstance(argument, int) and opcode.name.startswith("BININT"):
            integers.append(argument)
        elif opcode.name == "NEWFALSE":
            yield strings[0], next(filter(str.isdigit, strings)), integers[1 : 1 + len(integers) // 2]
            strings.clear()
