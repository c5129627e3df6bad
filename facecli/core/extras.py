"""Installation commands for facecli's optional dependencies."""

import shlex
import sys


def format_install_command(extra: str) -> str:
    """Return a pip command that lists the packages of `extra`. `pip install facecli[…]` would query PyPI."""
    from importlib.metadata import PackageNotFoundError, requires  # slow to import, and only errors need it

    try:
        requirements = [line.partition(";") for line in requires("facecli") or ()]
    except PackageNotFoundError:  # run from a checkout
        requirements = []
    packages = [package.strip() for package, _, marker in requirements if marker.strip() == f'extra == "{extra}"']
    return shlex.join([sys.executable, "-m", "pip", "install", *(packages or [f".[{extra}]"])])
