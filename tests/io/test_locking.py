"""The lock that every writer of a labels file or a sidecar holds."""

import errno
import fcntl
import os
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from facecli.io.locking import lock_for_update


def acquire_and_release(path):
    with lock_for_update(path):
        pass


def test_lock_is_reentrant_and_excludes_other_threads_through_symlinks():
    Path("other").mkdir()
    Path("other/link.csv").symlink_to("../labels.csv")
    with ThreadPoolExecutor() as executor:
        with lock_for_update(Path("labels.csv")):
            acquire_and_release(Path("other/link.csv"))
            executor.submit(acquire_and_release, Path("unrelated.csv")).result(timeout=60)
            waiter = executor.submit(acquire_and_release, Path("other/link.csv"))
            assert not wait([waiter], timeout=0.2).done
        waiter.result(timeout=60)


@pytest.mark.parametrize("name", ["a.jpg.xmp", "x" * 255, "missing/a.csv"])
def test_lock_leaves_no_file(name):
    with pytest.raises(ZeroDivisionError), lock_for_update(Path(name)):
        raise ZeroDivisionError
    assert os.listdir() == []


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_single_writer_works_on_file_system_without_locks(monkeypatch, code):
    def raise_unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    with lock_for_update(Path("labels.csv")), lock_for_update(Path("labels.csv")):
        Path("labels.csv").write_text("path,label\n")
    assert os.listdir() == ["labels.csv"]
