"""A writer process for tests/labeling/test_concurrent_labels.py. It prints each decision after saving it."""

import random
import sys
from pathlib import Path

from facecli.core.embedder_spec import Calibration, EmbedderSpec
from facecli.core.embeddings import Embeddings
from facecli.core.labels import LabelRow
from facecli.core.records import YES, Faces, Label, MediaItem
from facecli.io.labels_document import LabelsDocument
from facecli.labeling.album import Album
from facecli.labeling.edit_history import StaleRequestError

BOX = (0, 0, 50, 50)


def create_album(labels_path, photo_paths):
    spec = EmbedderSpec("synthetic", "1", "", "cosine", Calibration(0.5))
    items = [MediaItem(path, faces=Faces.of(BOX, embedding=[[1, 0]])) for path in photo_paths]
    return Album(Embeddings.of(spec, items), LabelsDocument(labels_path))


def write_decisions(labels_path, writer_name, decision_count):
    """Label photos of this writer alone, as the page does (with undo and rename) and as the batch commands do."""
    rng = random.Random(writer_name)
    photo_paths = [f"{writer_name}-{index}.jpg" for index in range(decision_count)]
    album = create_album(labels_path, photo_paths)
    document = LabelsDocument(labels_path)
    for index, photo_path in enumerate(photo_paths):
        name = f"Person {writer_name}-{index}"
        match rng.choice(["decide", "undo", "rename", "append"]):
            case "decide":
                album.label_faces([index], YES, name)
            case "undo":
                album.label_faces([index], YES, name)
                album.label_faces([index], "no", "Somebody else")
                try:
                    album.undo_edit(album.history.revision)
                except StaleRequestError:  # another writer came between
                    assert album.history.reload_revision == album.history.revision
            case "rename":
                album.label_faces([index], YES, f"Old {name}")
                album.rename_identity(f"Old {name}", name)
            case "append":
                with document.lock_and_refresh():
                    document.save([*document.rows, document.format_row(LabelRow(photo_path, "", Label(name, BOX)))])
        sys.stdout.write(f"{photo_path},{name}\n")
        sys.stdout.flush()


if __name__ == "__main__":
    write_decisions(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
