"""Selection of the rows of speed.py and commands.py, and of the size of their inputs.

`python benchmarks/speed.py ROW...` runs those rows, or all if none is named, and `--list` prints their names.
ROUNDS is the run count of each comparison (3). FRACTION is the fraction of each input that is used (1).
"""

import compileall
import math
import os
import sys

import facecli

INPUT_FRACTION = float(os.environ.get("FRACTION", "1"))


def scale_count(count):
    """Return `INPUT_FRACTION` of `count`, rounded up."""
    return math.ceil(count * INPUT_FRACTION)


def sample_inputs(items):
    """Return `INPUT_FRACTION` of the list `items`, evenly spaced."""
    count = scale_count(len(items))
    return [items[index * len(items) // count] for index in range(count)]


def run_rows(namespace):
    """Run the functions `benchmark_ROW` of the dict `namespace` that the command line selects."""
    rows = {name.removeprefix("benchmark_"): row for name, row in namespace.items() if name.startswith("benchmark_")}
    if sys.argv[1:] == ["--list"]:
        print(*rows, sep="\n")
        return
    if unknown_names := set(sys.argv[1:]) - rows.keys():
        sys.exit(f"no row is named {min(unknown_names)!r}; the rows are {', '.join(rows)}")
    # pip compiles an installed package, but not a checkout, where PYTHONDONTWRITEBYTECODE would add 0.3 s to each run.
    compileall.compile_dir(facecli.__path__[0], quiet=1)
    for name in sys.argv[1:] or rows:
        rows[name]()
