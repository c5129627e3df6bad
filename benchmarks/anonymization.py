"""What `blur-faces` leaves visible and what it masks wrongly. With STEP=N, a benchmark takes every Nth photo."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from harness import (
    DATA,
    embed_and_load,
    list_images,
    list_images_without_people,
    print_metrics,
    run_and_load_metrics,
    run_benchmarks,
    run_facecli,
    write_csv,
    write_path_list,
)
from PIL import Image

from facecli.anonymization.operating_points import match_kept_identities, rule_out_identities
from facecli.core import transforms
from facecli.io.datasets.box_annotations import read_boxes
from facecli.io.faces_csv import BOX_COLUMNS, get_landmark_columns
from facecli.io.images import LazyImage
from facecli.recognition.classifier import Classifier
from facecli.recognition.enrollment import prepare_enrollment
from facecli.recognition.quality_threshold import passes_quality_threshold
from facecli.recognition.user_labels import UserLabels

STEP = int(os.environ.get("STEP", "1"))
MIN_COVERED_SIZE = 24  # pixels
SWEEP_FACE_SIZES = 12, 14, 16, 20, 24, 32, 48, 64
SWEEP_IMAGE_SIZES = (2000, 1500), (4000, 3000), (8000, 6000)
SWEEP_IDENTITY_COUNT = 90
MIN_SHARP_QUALITY = 0.9


def read_pixels(path):
    return LazyImage.read(path).decode_at_scale()[0]


def run_blur_faces(*arguments):
    shutil.rmtree("public", ignore_errors=True)
    return run_facecli("blur-faces", *arguments, "-o", "public")


def convert_to_bitmaps(paths):
    """Save `paths` losslessly in a new directory, so that a copy differs from its original only under a mask."""
    shutil.rmtree("bitmaps", ignore_errors=True)
    Path("bitmaps").mkdir()
    bitmap_paths = [Path("bitmaps", f"{Path(path).stem}.bmp") for path in paths]
    for path, bitmap_path in zip(paths, bitmap_paths, strict=True):
        Image.fromarray(read_pixels(path)).save(bitmap_path)
    return bitmap_paths


def find_changed_pixels(path):
    return (read_pixels(Path("public", path.name)) != read_pixels(path)).any(axis=2)


def embed_main_faces(name, directory):
    """Return the main faces of `directory`, labeled by the paths of their directories within it."""
    embeddings = embed_and_load(f"{name}.h5", DATA / directory)
    embeddings = embeddings[embeddings.faces.number == 0]
    depth = 2 if name == "fiw" else 1
    labels = ["/".join(Path(path).parent.parts[-depth:]) for path in embeddings.path]
    return replace(embeddings, faces=embeddings.faces.replace_columns(label=labels))


def benchmark_coverage():
    """Measure the fraction of each true box that is under the opaque part of a mask."""
    directory = DATA / "wider/WIDER_val/images"
    annotations = read_boxes(DATA / "wider/wider_face_split/wider_face_val.mat", directory)
    annotations = [annotation for annotation in annotations if Path(annotation.path).exists()][::STEP]
    paths = convert_to_bitmaps([annotation.path for annotation in annotations])
    run_blur_faces("bitmaps", "--style", "solid")
    covered_fractions = []
    for annotation, path in zip(annotations, paths, strict=True):
        is_black = ~read_pixels(Path("public", path.name)).any(axis=2)
        is_informative = read_pixels(path).any(axis=2)
        is_counted = (annotation.faces.size >= MIN_COVERED_SIZE) & ~annotation.is_ignored
        for left, top, right, bottom in annotation.faces.box[is_counted].round().clip(0).astype(int):
            region = np.s_[top:bottom, left:right]
            covered_fractions.append(is_black[region][is_informative[region]].mean())
    metrics = {f"covered by {level:.0%}": np.mean(np.array(covered_fractions) >= level) for level in (0.5, 0.9)}
    metrics["pixels masked"] = np.mean([find_changed_pixels(path).mean() for path in paths])
    print_metrics(f"WIDER validation, {MIN_COVERED_SIZE} px or more", {"faces": len(covered_fractions)} | metrics)


def compose_sweep_image(probes, image_size, background_path):
    """Paste each photo of `probes` at each of `SWEEP_FACE_SIZES`, and return the image and the pasted faces."""
    canvas = cv2.resize(read_pixels(background_path), image_size, interpolation=cv2.INTER_CUBIC)
    spacing = image_size[0] / SWEEP_IMAGE_SIZES[0][0]
    pasted_faces = []
    x = 0
    y = 0
    for face_size in SWEEP_FACE_SIZES:
        cell_size = round(2.8 * face_size * spacing)
        for index, path in enumerate(probes.path):
            photo, to_source = LazyImage.read(path).resize_by_scale(face_size / probes.faces.size[index])
            if x + cell_size > image_size[0]:
                x = 0
                y += cell_size
            canvas[y : y + len(photo), x : x + photo.shape[1]] = photo
            to_canvas = transforms.make_translation(x, y) @ np.linalg.inv(to_source)
            pasted_faces.append((face_size, transforms.transform_faces(probes.faces[index], to_canvas)))
            x += cell_size
    return Image.fromarray(canvas), pasted_faces


def benchmark_sizes():
    """Paste LFW faces into large photos. Identify each at its original box and landmarks, before and after masking."""
    directories = [directory for directory in sorted((DATA / "lfw").iterdir()) if len(list_images(directory)) >= 4]
    paths_by_identity = list(map(list_images, directories[:SWEEP_IDENTITY_COUNT]))
    gallery_rows = ([path, path.parent.name] for paths in paths_by_identity for path in paths[:3])
    run_facecli("embed", write_csv("known.csv", ["path", "label"], gallery_rows), "-o", "known.h5")
    probe_rows = ([paths[3], paths[3].parent.name] for paths in paths_by_identity)
    probes = embed_and_load("probes.h5", write_csv("probes.csv", ["path", "label"], probe_rows))
    probes = probes[probes.faces.number == 0]
    pasted_by_name = {}
    shutil.rmtree("copies", ignore_errors=True)
    for index, image_size in enumerate(SWEEP_IMAGE_SIZES):
        indices = np.arange(index, len(probes), len(SWEEP_IMAGE_SIZES))[::STEP]
        name = f"{round(np.prod(image_size) / 1e6)}MP.jpg"
        image, pasted_by_name[name] = compose_sweep_image(probes[indices], image_size, list_images_without_people()[0])
        image.save(name, quality=92)
        print_metrics(f"blur-faces, {name}", vars(run_facecli("blur-faces", name, "-o", "copies")))

    def measure_identified(directory, sizes):
        # Each row is its own file, or else a name would go to only one of a person's faces.
        rows = []
        shutil.rmtree("crops", ignore_errors=True)
        Path("crops").mkdir()
        for name, pasted_faces in pasted_by_name.items():
            pixels = read_pixels(Path(directory, name))
            for size, face in (pasted for pasted in pasted_faces if pasted[0] in sizes):
                left, top = (face.box[0, :2] - size).clip(0).astype(int)
                path = f"crops/{len(rows)}.png"
                Image.fromarray(pixels[top : top + 3 * size, left : left + 3 * size]).save(path)
                shifted = transforms.transform_faces(face, transforms.make_translation(-left, -top))
                rows.append([path, face.label[0], *shifted.box[0], *shifted.points.ravel()])
        table = write_csv("crops.csv", ["path", "label", *BOX_COLUMNS, *get_landmark_columns(5)], rows)
        options = "--gallery", "known.h5", "--min-quality", 0, "--no-adapt"
        return {"faces": len(rows)} | run_and_load_metrics("classify-faces", table, *options)

    for sizes in SWEEP_FACE_SIZES[:1], SWEEP_FACE_SIZES[1:3], SWEEP_FACE_SIZES[3:]:
        for title, directory in ("originals", "."), ("copies", "copies"):
            print_metrics(f"{sizes} px, {title}", measure_identified(directory, sizes), "faces", "named_right", "top1")


def benchmark_faceless():
    paths = convert_to_bitmaps(list_images_without_people()[::STEP])
    run_blur_faces("bitmaps", "--style", "solid")
    fractions = np.array([find_changed_pixels(path).mean() for path in paths])
    metrics = {"photos": len(paths), "pixels masked": fractions.mean(), "photos with a mask": np.mean(fractions > 0)}
    print_metrics("photos without people", metrics)


def benchmark_touched():
    """Keep the main face of each LFW photo by a label, and count those in whose box any pixel changes."""
    paths = convert_to_bitmaps(list_images(DATA / "lfw")[:: 25 * STEP])
    embeddings = embed_and_load("touched.h5", write_path_list("photos.txt", paths))
    labels = write_csv("labels.csv", ["path", "label"], ([path, "kept"] for path in paths))
    run_blur_faces("bitmaps", "--labels", labels, "--person", "kept", "--style", "solid")
    is_touched = []
    has_neighbor = []
    for item in (item for item in embeddings.iterate_media_items() if item.faces):
        # The margin allows for the two passes' boxes, which differ slightly.
        margin = 0.05 * item.faces.size[0]
        left, top, right, bottom = (item.faces.box[0] + margin * np.array([1, 1, -1, -1])).astype(int)
        is_touched.append(find_changed_pixels(Path(item.path))[top:bottom, left:right].any())
        has_neighbor.append(len(item.faces) > 1)
    metrics = {"faces": len(is_touched), "touched": np.mean(is_touched)}
    metrics["touched without another face in the photo"] = np.mean(np.array(is_touched) & ~np.array(has_neighbor))
    print_metrics("kept LFW faces", metrics)


def select_families(embeddings, parity):
    """Return the faces of FIW's families whose number has `parity`, and each face's family number."""
    families = np.array([int(label[1:].split("/")[0]) for label in embeddings.faces.label])
    return embeddings[families % 2 == parity], families[families % 2 == parity]


def benchmark_keep(parity=1):
    """Keep one random member of each odd-numbered FIW family, each in a run of their own or all in one run."""
    embeddings, families = select_families(embed_main_faces("fiw", "fiw"), parity)
    labels = embeddings.faces.label
    for enrolled_count in 1, 3:
        rng = np.random.default_rng(0)
        outcomes = {"one per run": ([], []), "all in one run": ([], [])}
        for _ in range(3):
            trials = []
            for family in np.unique(families):
                members, counts = np.unique(labels[families == family], return_counts=True)
                if (counts >= enrolled_count + 3).any():
                    member = rng.choice(members[counts >= enrolled_count + 3])
                    indices = rng.permutation(np.flatnonzero(labels == member))
                    enrolled = indices[passes_quality_threshold(embeddings.faces[indices])][:enrolled_count]
                    own = np.setdiff1d(indices, enrolled)
                    trials.append((enrolled, own, np.flatnonzero((families == family) & (labels != member))))
            runs = [("one per run", [trial]) for trial in trials] + [("all in one run", trials)]
            for title, run_trials in runs:
                enrolled, own, relatives = map(np.concatenate, zip(*run_trials, strict=True))
                classifier = Classifier.of(prepare_enrollment(embeddings[enrolled]))
                for indices, is_kept in zip((own, relatives), outcomes[title], strict=True):
                    probes = embeddings[indices]
                    arguments = set(classifier.names), probes.faces, probes.path, UserLabels(len(probes))
                    is_kept.extend(match_kept_identities(classifier, *arguments)[1])
        for title, (is_own_kept, is_relative_kept) in outcomes.items():
            metrics = {"own": len(is_own_kept), "own visible": np.mean(is_own_kept)}
            metrics |= {"relatives": len(is_relative_kept), "relatives visible": np.mean(is_relative_kept)}
            print_metrics(f"FIW, {enrolled_count} enrolled, {title}", metrics)


def measure_hiding(title, selfies, album, hidden_count):
    """Hide `hidden_count` random people by one of their sharp `selfies`, in an album of theirs and 300 other faces."""
    rng = np.random.default_rng(0)
    selfies = selfies[selfies.faces.quality >= MIN_SHARP_QUALITY]
    names, counts = np.unique(album.faces.label, return_counts=True)
    names = np.intersect1d(names[counts >= 2], selfies.faces.label)
    is_own_masked = []
    is_other_masked = []
    for _ in range(100 // hidden_count):
        hidden_names = rng.choice(names, hidden_count, replace=False)
        gallery = selfies[np.array([rng.choice(np.flatnonzero(selfies.faces.label == name)) for name in hidden_names])]
        own = np.concatenate([rng.permutation(np.flatnonzero(album.faces.label == name))[:20] for name in hidden_names])
        own = own[~np.isin(album.path[own], gallery.path)]
        is_other = ~np.isin(album.faces.label, hidden_names) & (album.faces.quality >= MIN_SHARP_QUALITY)
        faces = album.faces[np.append(own, rng.permutation(np.flatnonzero(is_other))[:300])]
        classifier = Classifier.of(prepare_enrollment(gallery))
        _, is_ruled_out = rule_out_identities(classifier, set(hidden_names), faces, UserLabels(len(faces)))
        is_own_masked.extend(~is_ruled_out[: len(own)])
        is_other_masked.extend(~is_ruled_out[len(own) :])
    metrics = {"faces": len(is_own_masked), "masked": np.mean(is_own_masked)}
    print_metrics(f"{title}, {hidden_count} hidden", metrics | {"others' sharp faces masked": np.mean(is_other_masked)})


def benchmark_hide():
    """Use the people who were not used to choose the operating point: every second one of Pins, and odd families."""
    pins = embed_main_faces("pins", "pins")
    pins = pins[np.isin(pins.faces.label, np.unique(pins.faces.label)[1::2])]
    fiw, _ = select_families(embed_main_faces("fiw", "fiw"), 1)
    for title, embeddings in ("Pins", pins), ("FIW", fiw):
        for hidden_count in 2, 20:
            measure_hiding(title, embeddings, embeddings, hidden_count)
    selfies = embed_main_faces("rof-neutral", "rof/neutral")
    for occlusion in "sunglasses", "masked":
        album = embed_main_faces(f"rof-{occlusion}", f"rof/{occlusion}")
        labels = [label.partition("_wearing")[0] for label in album.faces.label]
        measure_hiding(f"ROF, {occlusion}", selfies, replace(album, faces=album.faces.replace_columns(label=labels)), 2)


run_benchmarks(
    benchmark_coverage, benchmark_sizes, benchmark_faceless, benchmark_touched, benchmark_keep, benchmark_hide
)
