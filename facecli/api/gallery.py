"""The API's gallery: identities that can be loaded, changed, identified and saved."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, Self

from facecli.api.arguments import (
    FilePath,
    ImageLike,
    check_name,
    check_number,
    check_optional_path,
    check_path,
    check_rate,
    make_argument_error,
    translate_os_errors,
)
from facecli.api.functions import embed_image, make_pipeline
from facecli.api.records import EmbeddedFaces, check_embedded, get_dimension_count
from facecli.core.embeddings import Embeddings
from facecli.core.errors import FacecliError
from facecli.core.file_kinds import FileKind
from facecli.core.records import Faces
from facecli.embedding.lookup import find_embedder, find_matching_embedder
from facecli.io.embeddings import SUFFIXES, find_foreign_names, write_embeddings
from facecli.io.paths import get_path_key
from facecli.io.transaction import FileVersion, get_file_version
from facecli.pipeline.face_pipeline import Pipeline
from facecli.recognition.identification import IdentificationResult
from facecli.recognition.live_gallery import LiveGallery, UnknownIdentityError, concat_embeddings
from facecli.recognition.verdict import Verdict, select_pair_threshold, verify_main_faces

log = logging.getLogger(__name__)


class Gallery:
    """Enrolled identities, against which faces are identified. All methods are thread-safe."""

    def __init__(
        self, *, far: float | None = None, min_quality: float | None = None, embedder: FilePath | None = None
    ) -> None:
        """Create an empty gallery. `far` is the target false positive identification rate (FPIR).

        Without `embedder`, the first enrollment selects it: that of the embedded faces, or the default for an image.
        """
        self._far = check_rate("far", far)
        self._min_quality = check_number("min_quality", min_quality, 0, 1)
        self._embedders = [name] if (name := check_optional_path("embedder", embedder)) else []
        self._live: LiveGallery | None = None  # None until the embedder is known
        self._dimension_count: int | None = None
        self._file_versions: dict[str, FileVersion] = {}  # of the files that were loaded or saved, by path key
        self._write_lock = threading.RLock()
        if name:
            self._start(Embeddings.of(find_embedder(name).spec, []))

    @classmethod
    def load(
        cls,
        *sources: FilePath,
        far: float | None = None,
        min_quality: float | None = None,
        embedder: FilePath | None = None,
        images: FilePath | None = None,
    ) -> Self:
        """Enroll `sources`: embeddings files, image lists, or directories with one subdirectory per identity.

        `far` is the target false positive identification rate (FPIR). `images` is the base directory of relative paths.
        """
        from facecli.pipeline.embedding_loader import EmbeddingLoader
        from facecli.pipeline.identification import enroll_embeddings
        from facecli.runtime.batch_runner import InProcessBatchRunner

        if not sources:
            raise make_argument_error("sources", sources, "a file or a directory; Gallery() creates an empty gallery")
        paths = [Path(check_path("sources", source)) for source in sources]
        gallery = cls(far=far, min_quality=min_quality, embedder=embedder)
        image_directory = None if images is None else Path(check_path("images", images))
        loader = EmbeddingLoader(make_pipeline(), InProcessBatchRunner(), gallery._embedders, image_directory)
        with translate_os_errors():
            gallery._file_versions = {get_path_key(path): get_file_version(path) for path in paths}
            embeddings = loader.load_gallery(paths)
        is_empty = not embeddings and not embeddings.faceless_items
        if is_empty and not embeddings.spec.checksum:  # a CSV without rows records no embedder
            return gallery
        if gallery._live:
            gallery._live.spec.require_match(embeddings.spec, paths[0])
        live = gallery._start(embeddings)
        if not is_empty:
            enrollment = enroll_embeddings(embeddings, paths[0], gallery._min_quality)
            live.refresh(lambda *_: enrollment.to_gallery())
            live.get_classifier()  # an unmeasurable `far` is an error here, not in the first identification
        return gallery

    @property
    def people(self) -> list[str]:
        """The sorted names of the enrolled identities."""
        return self._live.names if self._live else []

    def add_identity(self, name: str, faces: ImageLike | EmbeddedFaces | Sequence[ImageLike | EmbeddedFaces]) -> None:
        """Enroll the main face of each of `faces` as `name`, in addition to its earlier faces.

        If one of them has no face, or one below the minimum quality, raise `FacecliError` and enroll nothing.
        """
        name = check_name(name)
        items: list[Any] = list(faces) if isinstance(faces, list | tuple) else [faces]
        if not items:
            raise make_argument_error("faces", faces, "at least one image, or embedded faces")
        embedded = [self._embed(f"faces[{index}]", item) for index, item in enumerate(items)]
        with self._write_lock:
            live = self._live or LiveGallery(Embeddings.of(embedded[0].spec, []), self._far, self._min_quality)
            dimension_count = self._dimension_count or embedded[0].embedding.shape[-1]
            parts = []
            for index, item in enumerate(embedded):
                check_embedded(f"faces[{index}]", item, live.spec, dimension_count)
                try:
                    parts.append(live.prepare_rows(name, item))
                except FacecliError as error:
                    raise FacecliError(f"`faces[{index}]=`: {error}") from None
            live.add_rows(concat_embeddings(parts))
            self._dimension_count = dimension_count
            self._live = live

    def remove_identity(self, name: str) -> None:
        """Remove the faces labeled `name`, and the unlabeled faces that are identified as `name`."""
        from facecli.labeling.gallery_erasure import make_erasure_filter

        name = check_name(name)
        with self._write_lock:
            if self._live is None:
                raise UnknownIdentityError(name)
            embeddings = self._live.get_embeddings()
            if (row_filter := make_erasure_filter(name, embeddings, self._live)) is None:
                raise UnknownIdentityError(name)
            remaining = replace(
                embeddings,
                cache_key=row_filter.new_columns["stamp"],
                faceless_items=list(compress(embeddings.faceless_items, row_filter.kept_faceless)),
            )
            self._live.replace_rows(remaining[row_filter.kept_faces])

    def name(self, faces: EmbeddedFaces | ImageLike) -> IdentificationResult:
        """Identify `faces`, or the faces in an image. Return `labels` (a name or "unknown") and `scores`, 0 to 1."""
        faces = self._embed("faces", faces)
        live = self._live or LiveGallery(Embeddings.of(faces.spec, []), self._far, self._min_quality)
        live.spec.require_match(faces.spec, "`faces=`")  # another thread may have selected the embedder meanwhile
        return live.identify([faces])[0]

    def verify(
        self, faces: EmbeddedFaces | ImageLike, name: str, *, threshold: float | None = None, far: float | None = None
    ) -> Verdict:
        """Compare the main face of `faces` with the mean embedding of the identity `name`, as `facecli.verify` does."""
        name = check_name(name)
        if self._live is None:
            raise UnknownIdentityError(name)
        spec = self._live.spec
        threshold = select_pair_threshold(spec, check_number("threshold", threshold), check_rate("far", far))
        centroid = self._live.get_centroid(name)
        faces = self._embed("faces", faces, expect_face=True)
        return verify_main_faces(spec, faces, centroid, threshold, self._min_quality)

    def refresh(self) -> None:
        """Audit the labels and measure the threshold again, which a large gallery defers after a change."""
        if self._live and self._live.changed_count:
            self._live.refresh()

    def save(self, path: FilePath) -> None:
        """Write the gallery to the embeddings file `path`, atomically.

        Raise `FacecliError` if another writer has changed the file since this gallery loaded or saved it.
        """
        from facecli.io.locking import lock_for_update

        target = Path(check_path("path", path))
        if target.suffix.lower() not in SUFFIXES:
            raise make_argument_error("path", str(target), f"a name that ends in {' or '.join(SUFFIXES)}")
        with self._write_lock, translate_os_errors(), lock_for_update(target):
            self._protect_file(target)
            embeddings = self._live.get_embeddings() if self._live else Embeddings.of(find_embedder().spec, [])
            dimension_count = self._dimension_count or get_dimension_count(self._get_pipeline().embedding_stage.load())
            write_embeddings(target, embeddings.spec, dimension_count, embeddings.iterate_media_items())
            self._file_versions[get_path_key(target)] = get_file_version(target)

    def _protect_file(self, path: Path) -> None:
        """Refuse to replace `path` if that loses another writer's data. Back up a file that was never loaded."""
        from facecli.io.kind_detection import require_kind
        from facecli.io.result_tables import save_backup

        require_kind(path, FileKind.EMBEDDINGS)
        if not path.is_file() or not path.stat().st_size:
            return
        if get_path_key(path) not in self._file_versions:
            backup_path = save_backup(path, "replaced")
            log.warning("%s: this gallery did not load it; the previous file is kept as %s", path, backup_path.name)
        elif self._file_versions[get_path_key(path)] != get_file_version(path):
            raise FacecliError(f"{path}: another writer has changed it; load it again, or save under another name")
        elif names := find_foreign_names(path):
            raise FacecliError(f"{path}: saving would drop {min(names)!r}; save under another name")

    def _start(self, embeddings: Embeddings) -> LiveGallery:
        self._dimension_count = embeddings.faces.embedding.shape[1] if embeddings else None
        self._live = LiveGallery(embeddings, self._far, self._min_quality)
        return self._live

    def _get_pipeline(self) -> Pipeline:
        return make_pipeline(find_matching_embedder(self._live.spec, self._embedders) if self._live else None)

    def _embed(self, parameter: str, faces: EmbeddedFaces | ImageLike, *, expect_face: bool = False) -> EmbeddedFaces:
        """Return `faces`, or the faces in that image, and check that they are comparable with the gallery's."""
        if not isinstance(faces, Faces):
            pipeline = self._get_pipeline()
            faces = embed_image(pipeline.with_face_required() if expect_face else pipeline, parameter, faces)
        return check_embedded(parameter, faces, self._live.spec if self._live else None, self._dimension_count)
