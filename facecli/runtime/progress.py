"""Progress bars, on a terminal only."""

import sys
from collections.abc import Iterable


def show_progress[T](items: Iterable[T], total: int, unit: str) -> Iterable[T]:
    """Wrap `items` in a progress bar of `total` steps, if standard error is a terminal."""
    if not sys.stderr.isatty():
        return items
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # its monitor thread would prevent forking the workers
    return tqdm(items, total=total, unit=f" {unit}", leave=False, delay=0.5)
