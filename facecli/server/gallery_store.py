"""The served gallery: a `LiveGallery` that mirrors an embeddings file, which other processes may also write.

The file is the only record. A change takes the file's lock, reads what other writers did, and is on disk before it is
applied in memory. Every read first compares the file's version, so it sees each change that anybody acknowledged.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from facecli.core.embeddings import Embeddings
from facecli.core.errors import FacecliError, describe_os_error
from facecli.core.records import Faces
from facecli.embedding.lookup import find_embedder, find_matching_embedder
from facecli.io.embeddings import find_foreign_names, iterate_array_blocks, write_embeddings
from facecli.io.embeddings_filter import write_filtered_copy
from facecli.io.h5_appender import H5Appender, sync_directory
from facecli.io.locking import POLL_INTERVAL_SECONDS, lock_for_update
from facecli.io.paths import PathResolver
from facecli.io.transaction import FileWriter, commit_files, get_file_version
from facecli.labeling.erasure_files import find_backups, find_caches, find_leftovers, list_aliases
from facecli.labeling.gallery_erasure import make_erasure_filter
from facecli.pipeline.embedding_loader import load_embeddings
from facecli.pipeline.identification import enroll_embeddings
from facecli.recognition.identification import IdentificationResult
from facecli.recognition.live_gallery import LiveGallery, UnknownIdentityError, concat_embeddings
from facecli.server.limits import UnavailableError

log = logging.getLogger(__name__)


class GalleryStore:
    """The gallery in the h5 or npz embeddings file `path`. All methods are thread-safe."""

    def __init__(self, path: Path, embedder: str | None, far: float | None, min_quality: float | None) -> None:
        """Load `path`, or create it. `embedder` must match its embeddings; None selects the embedder that made them."""
        self._path = path
        self._embedders = [embedder] if embedder else []
        self._appender = H5Appender(path) if path.suffix.lower() == ".h5" else None
        self._write_lock = threading.Lock()  # for file systems without locks; taken before the file's lock
        self._version_lock = threading.RLock()  # keeps `_version` and `_gallery` consistent; taken last
        self._release_time = -math.inf  # of the file's lock
        with lock_for_update(path):
            for leftover in self._find_beside(find_leftovers):
                leftover.unlink(missing_ok=True)
            if not path.exists() or not path.stat().st_size:
                model = find_embedder(embedder)
                write_embeddings(path, model.spec, model.get_dimension_count(), [])
            self._version = get_file_version(path)
            embeddings = load_embeddings([path], None, self._embedders)
        self.embedder = find_matching_embedder(embeddings.spec, self._embedders)
        self.spec = embeddings.spec
        self.min_quality = min_quality
        self._dimension_count = find_embedder(self.embedder).get_dimension_count()
        self._check_embeddings(embeddings)
        self._gallery = LiveGallery(embeddings, far, min_quality)
        if self._gallery.names:
            enrollment = enroll_embeddings(embeddings, path, min_quality)
            self._gallery.refresh(lambda *_: enrollment.to_gallery())
            self._gallery.get_classifier()
        elif embeddings:
            log.warning("%s: nobody is enrolled, because no face has a label and the minimum quality", path)

    def get_gallery(self) -> LiveGallery:
        """Return the gallery, after reading the file again if it has changed."""
        with self._version_lock, _translate_storage_errors():
            if (version := get_file_version(self._path)) != self._version:
                embeddings = load_embeddings([self._path], None, self._embedders)
                self._check_embeddings(embeddings)
                self._gallery.replace_rows(embeddings)
                self._version = version
        return self._gallery

    def identify(self, probes: Sequence[Faces]) -> list[IdentificationResult]:
        gallery = self.get_gallery()
        with _translate_storage_errors():  # such as a `far` that the gallery's new size cannot measure
            return gallery.identify(probes)

    def enroll(self, name: str, faces: Faces) -> str:
        """Add the main face of `faces` to the identity `name`, and return the gallery's spelling of that name."""
        with self._lock_file():
            gallery = self.get_gallery()
            rows = gallery.prepare_rows(name, faces)
            items = rows.iterate_media_items()
            block = next(iterate_array_blocks(self.spec, self._dimension_count, items, PathResolver(self._path)))
            with self._version_lock, _translate_storage_errors():
                if self._appender and self._appender.append(block):
                    gallery.add_rows(rows)
                    self._version = get_file_version(self._path)
                else:
                    self._rewrite_file(concat_embeddings([gallery.get_embeddings(), rows]))
        return str(rows.faces.label[0])

    def erase(self, name: str) -> None:
        """Remove the identity `name` from the file and its backups, and delete the caches and temporary files."""
        with self._lock_file():
            gallery = self.get_gallery()
            with _translate_storage_errors():
                writers: dict[Path, FileWriter | None] = {
                    path: partial(write_filtered_copy, path, row_filter)
                    for path, embeddings in [*self._read_backups(), (self._path, gallery.get_embeddings())]
                    if (row_filter := make_erasure_filter(name, embeddings, gallery))
                }
            if not writers:
                raise UnknownIdentityError(name)
            with _translate_storage_errors():
                for path in (*self._find_beside(find_leftovers), *self._find_beside(find_caches)):
                    path.unlink(missing_ok=True)
                commit_files(writers, {self._path: self._version})
                sync_directory(self._path.resolve().parent)
            self.get_gallery()
        self.prepare_next_change()

    def prepare_next_change(self) -> None:
        """Copy the file ahead of the next enrollment, if that is needed and possible."""
        with suppress(OSError, UnavailableError):  # an enrollment reports the cause
            if self._appender and not self._appender.has_spare:
                with self._lock_file():
                    if not self._appender.has_spare:
                        self._appender.prepare_spare()

    def close(self) -> None:
        with self._write_lock:
            if self._appender:
                self._appender.remove_spare()

    @contextmanager
    def _lock_file(self) -> Iterator[None]:
        with self._write_lock, ExitStack() as stack:
            # Other writers poll for the lock, so back-to-back changes would starve them.
            time.sleep(max(0, self._release_time + 2 * POLL_INTERVAL_SECONDS - time.monotonic()))
            stack.callback(self._record_release)
            with _translate_storage_errors():
                stack.enter_context(lock_for_update(self._path, fail_on_timeout=True))
            yield

    def _record_release(self) -> None:
        self._release_time = time.monotonic()

    def _rewrite_file(self, embeddings: Embeddings) -> None:
        """Replace the file, which is an npz or has the layout of another release, by `embeddings`."""
        if names := find_foreign_names(self._path):
            raise FacecliError(f"{self._path}: an enrollment would drop {min(names)!r}, which another program added")
        write_embeddings(self._path, self.spec, self._dimension_count, embeddings.iterate_media_items())
        sync_directory(self._path.resolve().parent)

    def _check_embeddings(self, embeddings: Embeddings) -> None:
        self.spec.require_match(embeddings.spec, self._path)
        if embeddings and (count := embeddings.faces.embedding.shape[1]) != self._dimension_count:
            raise FacecliError(f"{self._path}: its embeddings have {count} values, not {self._dimension_count}")

    def _read_backups(self) -> Iterator[tuple[Path, Embeddings]]:
        for path in self._find_beside(find_backups):
            try:
                yield path, load_embeddings([path])
            except FacecliError as error:
                log.warning("%s; nothing is erased from this backup", error)

    def _find_beside(self, find_files: Callable[[Path], Iterable[Path]]) -> set[Path]:
        return {path.resolve() for alias in list_aliases(self._path) for path in find_files(alias)}


@contextmanager
def _translate_storage_errors() -> Iterator[None]:
    """Report a file that is locked, missing, damaged or on a full disk as `UnavailableError`."""
    try:
        yield
    except OSError as error:
        raise UnavailableError(describe_os_error(error)) from error
    except FacecliError as error:
        raise UnavailableError(str(error)) from error
