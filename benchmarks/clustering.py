"""Pairwise F-score on LFW's identities with 4 or more photos (at most 10 each), and on ORL."""

from collections import Counter
from pathlib import Path

import numpy as np
from harness import DATA, embed_and_load, list_images, print_metrics, run_and_load_metrics, write_embedding_subset

lfw = embed_and_load("lfw.h5", DATA / "lfw")
photo_counts = Counter(path.parent.name for path in list_images(DATA / "lfw"))
identity_sizes, photo_numbers = np.array(
    [(photo_counts[Path(path).parent.name], int(path[-8:-4])) for path in lfw.path]
).T
is_selected = (identity_sizes >= 4) & (photo_numbers <= 10)
embed_and_load("orl.h5", DATA / "orl")
for title, file in {
    "LFW": write_embedding_subset("clean.h5", lfw, is_selected & (lfw.faces.number == 0)),
    "LFW with distractors and background faces": write_embedding_subset(
        "mixed.h5", lfw, is_selected | (identity_sizes == 1)
    ),
    "ORL": "orl.h5",
}.items():
    print_metrics(title, run_and_load_metrics("cluster-faces", file))
