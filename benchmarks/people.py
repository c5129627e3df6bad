"""The labeled faces of the public data sets, embedded once. EMBEDDER selects the embedder."""

import os
from dataclasses import replace
from pathlib import Path

from harness import DATA, embed_and_load

EMBEDDER = os.environ.get("EMBEDDER", "faceid-large")


def load_main_faces(name, source, get_label=lambda path: path.parent.name, embedder=EMBEDDER):
    """Return each photo's main face, labeled by `get_label(path)`. A photo without a face counts as unidentified."""
    embeddings = embed_and_load(f"{Path(embedder).stem}-{name}.h5", source, "--embedder", embedder)
    embeddings = embeddings[embeddings.faces.number == 0]
    return replace(
        embeddings,
        faces=embeddings.faces.replace_columns(label=[get_label(Path(path)) for path in embeddings.path]),
        faceless_items=[replace(item, label=get_label(Path(item.path))) for item in embeddings.faceless_items],
    )


def load_rof(part, embedder=EMBEDDER):
    return load_main_faces(
        f"rof-{part}", DATA / "rof" / part, lambda path: path.parent.name.partition("_wearing")[0], embedder
    )


def load_fiw(embedder=EMBEDDER):
    return load_main_faces("fiw", DATA / "fiw", lambda path: "/".join(path.parts[-3:-1]), embedder)
