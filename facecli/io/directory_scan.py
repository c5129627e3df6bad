"""Finding the images and videos below a directory, and the subdirectories whose names may be identities."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path

from facecli.core.captures import get_capture_stem
from facecli.core.records import MediaItem
from facecli.io import jpeg_xl, raw_images
from facecli.io.videos import is_video

OUTPUT_MARKER = ".facecli-output"  # marks an output directory, which scans skip
RAW_SUFFIXES = {
    *(".3fr", ".ari", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".gpr", ".iiq", ".k25", ".kdc"),
    *(".mef", ".mos", ".mrw", ".nef", ".nrw", ".orf", ".ori", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf"),
    *(".srw", ".x3f"),
}
CAMERA_SUFFIXES = {".jpg", ".jpeg", ".heic", ".heif", ".hif"}  # what a camera saves beside a RAW file
IMAGE_SUFFIXES = {
    *(".jpe", ".jfif", ".mpo", ".insp", ".png", ".webp", ".avif", ".avifs", ".heics", ".jxl", ".tif", ".tiff", ".bmp"),
    *(".gif", ".pgm", ".ppm", ".pbm", ".pnm", ".jp2", ".j2k", ".jpf", ".jpx", *CAMERA_SUFFIXES, *RAW_SUFFIXES),
}
UNSUPPORTED_SUFFIXES = {  # media formats without a decoder
    *(".ogv", ".jxr", ".wdp", ".psd", ".psb", ".xcf", ".exr", ".hdr", ".tga", ".pcx", ".qoi", ".livp", ".dcm")
}
IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*", jpeg_xl.SIGNATURES[1])
IMAGE_BRANDS = (b"WEBP", b"heic", b"heix", b"mif1", b"avif")  # at offset 8
MIN_JPEG_TO_RAW_SIZE_RATIO = 0.01  # a JPEG with fewer bytes is a thumbnail of the RAW file beside it, or damaged
# Thumbnail and trash directories of NAS devices, desktops and photo managers. Hidden directories are always skipped.
CACHE_AND_TRASH_PATTERN = re.compile(
    r"(^|/)(@eaDir|@__thumb|@Recycle|@Recently-Snapshot|@tmp|@Transcode|#recycle|#snapshot|\$RECYCLE\.BIN|RECYCLER"
    r"|System Volume Information|__MACOSX|lost\+found|Network Trash Folder|Temporary Items|iPod Photo Cache"
    r"|[^/]*\.lrdata|[^/]*\.(photoslibrary|photolibrary|aplibrary)/(resources|private|scopes|Thumbnails|Previews)"
    r"|CaptureOne/Cache|Takeout/Google [^/]+/(Trash|Bin))$",
    re.IGNORECASE,
)
DATE_PATTERN = re.compile(r"(?<![a-z\d])(19|20)\d\d([01]\d([0-3]\d)?)?(?![a-z\d])", re.IGNORECASE)
# The directories that programs and cameras lay out: Apple Photos, Google Takeout, and a memory card's DCIM.
MANAGED_LAYOUT_PATTERN = re.compile(r"\.(photoslibrary|photolibrary|aplibrary)/|/Takeout/Google.[^/]+/|/DCIM/")
HIDDEN_REASON = "hidden images or directories of images skipped"

type SkippedPaths = dict[str, list[str]]  # by reason

log = logging.getLogger(__name__)


def is_image(path: str | Path) -> bool:
    """Return whether `path` has an image suffix or, failing that, an image signature in its first 16 bytes."""
    if _get_suffix(path) in IMAGE_SUFFIXES:
        return True
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        header = file.read(16)
    return (
        header.startswith(IMAGE_SIGNATURES)
        or header[8:12] in IMAGE_BRANDS
        or bool(raw_images.SIGNATURE_PATTERN.match(header))
    )


def scan_directory(
    directory: Path, people: bool | None = None, *, videos: bool = False, keep_raw_pairs: bool = False
) -> list[MediaItem]:
    """Return the images below `directory`, and with `videos` the videos too, in sorted order.

    `people` says whether a first-level subdirectory's name labels the main face of its images. With None, the labels
    are tentative; see `MediaItem.label_directory`. A RAW file beside its JPEG is skipped, unless `keep_raw_pairs`.
    """
    skipped: SkippedPaths = defaultdict(list)
    label_by_path = {}
    for path, label in _walk_directory(str(directory), "", frozenset(), skipped):
        if is_video(path) and _is_source_code(path):
            continue
        if is_video(path) and not videos:
            skipped["videos skipped; `videos=True` reads them"].append(path)
        elif is_video(path) or is_image(path):
            label_by_path[os.path.normpath(path)] = label
        elif _get_suffix(path) in UNSUPPORTED_SUFFIXES:
            skipped["files skipped, because their format is not supported"].append(path)
    for path in [] if keep_raw_pairs else _find_paired_raw_files(list(label_by_path)):
        skipped["RAW files skipped, because the JPEG or HEIF file of the same capture is read"].append(path)
        del label_by_path[path]
    if people:  # hiding a photo is a way to take it out of a gallery
        skipped.pop(HIDDEN_REASON, None)
    for reason, paths in skipped.items():
        log.warning("%s: %d %s (the first is %s)", directory, len(paths), reason, os.path.relpath(paths[0], directory))
    if people is not None:
        return [MediaItem(path, label if people else "") for path, label in label_by_path.items()]
    names = _select_candidate_names(directory, label_by_path)
    directory_by_name = {name: os.path.normpath(directory / name) for name in names}
    return [
        MediaItem(path, label, label_directory=directory_by_name[label]) if label in names else MediaItem(path)
        for path, label in label_by_path.items()
    ]


def _get_suffix(path: str | Path) -> str:
    return os.path.splitext(path)[1].lower()


def _is_source_code(path: str) -> bool:
    """Return whether `path` is a text file with a suffix that camcorders use too, such as `go.mod`."""
    if _get_suffix(path) not in (".ts", ".mts", ".mod") or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        header = file.read(1024)
    return bool(header) and b"\0" not in header


def _find_paired_raw_files(paths: Sequence[str]) -> list[str]:
    """Return the RAW files in `paths` whose capture also has a JPEG or HEIF file in `paths`."""
    raw_paths = [path for path in paths if _get_suffix(path) in RAW_SUFFIXES and os.path.exists(path)]
    if not raw_paths:
        return []
    size_by_stem = {
        get_capture_stem(path): os.path.getsize(path)
        for path in paths
        if _get_suffix(path) in CAMERA_SUFFIXES and os.path.exists(path)
    }
    return [
        path
        for path in raw_paths
        if size_by_stem.get(get_capture_stem(path), 0) > MIN_JPEG_TO_RAW_SIZE_RATIO * os.path.getsize(path)
    ]


def _select_candidate_names(directory: Path, label_by_path: Mapping[str, str]) -> set[str]:
    """Return the subdirectory names that may be identities, judging by the layout of `directory` alone.

    None may be if one starts with a date or at least half contain one. Years count as names among other numeric IDs.
    """
    all_names = set(label_by_path.values()) - {""}
    path_by_parent = {os.path.dirname(path): path for path in label_by_path}
    managed_names = {
        label_by_path[path]
        for path in path_by_parent.values()
        if MANAGED_LAYOUT_PATTERN.search(Path(os.path.abspath(path)).as_posix())
    }
    names = all_names - managed_names
    has_numeric_ids = any(name.isdecimal() and len(name) > 2 and not DATE_PATTERN.fullmatch(name) for name in names)
    dated_names = {name for name in names if DATE_PATTERN.search(name) and not (has_numeric_ids and name.isdecimal())}
    if any(map(DATE_PATTERN.match, dated_names)) or 2 * len(dated_names) >= len(names):
        names = set()
    if excluded_names := sorted(name for name in all_names - names if not DATE_PATTERN.match(name)):
        log.warning(
            "%s: subdirectories such as %s are not taken as people, because %s; embed `people=True` overrides this",
            directory,
            excluded_names[0],
            "a program or a camera made them" if excluded_names[0] in managed_names else "it is sorted by date",
        )
    return names


def _has_image_name(entry: os.DirEntry[str]) -> bool:
    """Return whether `entry` is named like an image or its iCloud placeholder. AppleDouble files are not images."""
    return not entry.name.startswith("._") and _get_suffix(entry.name.removesuffix(".icloud")) in IMAGE_SUFFIXES


def _walk_directory(
    directory: str, label: str, ancestors: Set[str], skipped: SkippedPaths
) -> Iterator[tuple[str, str]]:
    """Yield each file's path and label. `ancestors` holds the real paths of the parents, to detect symlink cycles."""
    real_path = os.path.realpath(directory)
    if real_path in ancestors:
        return
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if entry.name.startswith("."):
            is_directory = os.path.isdir(entry) and os.access(entry, os.R_OK)
            if any(map(_has_image_name, list(os.scandir(entry)) if is_directory else [entry])):
                skipped[HIDDEN_REASON].append(entry.path)
        elif entry.is_file(follow_symlinks=False) or os.path.isfile(entry) or not os.path.exists(entry):
            yield entry.path, label  # a dangling symlink is reported when it is read
        elif not entry.is_dir():
            log.warning("%s: skipped: it is a pipe or a device, not a file", entry.path)
        elif CACHE_AND_TRASH_PATTERN.search(Path(entry).as_posix()):
            skipped["thumbnail or trash directories skipped"].append(entry.path)
        elif not os.access(entry, os.R_OK | os.X_OK):
            log.warning("%s: directory skipped: permission denied", entry.path)
        elif os.path.exists(os.path.join(entry, OUTPUT_MARKER)):
            log.warning("%s: directory skipped: it holds a command's output; name it to have it read", entry.path)
        else:
            yield from _walk_directory(entry.path, label or entry.name, ancestors | {real_path}, skipped)
