"""The identities in labeled pairs, inferred from the pairs' paths."""

import os
from collections.abc import Sequence

import numpy as np

from facecli.core.records import Array


def infer_identities(paths: Sequence[str], path_indices: Array, is_genuine: Array) -> Array:
    """Return (N, 2) identity indices for the pairs of distinct `paths` at `path_indices`, shape (N, 2).

    Two images have one identity if genuine pairs connect them, or if they share a directory without an impostor pair.
    """
    from scipy.sparse import coo_array, csgraph

    directory_nodes = len(paths) + np.unique(list(map(os.path.dirname, paths)), return_inverse=True)[1]

    def find_components(edges: Array) -> Array:
        graph = coo_array((np.ones(len(edges)), edges.T), shape=(directory_nodes.max() + 1,) * 2)
        return np.asarray(csgraph.connected_components(graph, directed=False)[1][path_indices])

    genuine_edges = path_indices[is_genuine]
    components = find_components(np.vstack([genuine_edges, np.column_stack([np.arange(len(paths)), directory_nodes])]))
    mixed_components = components[~is_genuine & (components[:, 0] == components[:, 1])]
    return np.where(
        np.isin(components, mixed_components), components.max() + 1 + find_components(genuine_edges), components
    )
