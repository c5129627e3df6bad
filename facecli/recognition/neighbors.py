"""Nearest-neighbor search: exact for tens of thousands of embeddings, and approximate, with Faiss, for more."""

import math

import numpy as np

from facecli.core.records import Array, EmbeddingMatrix
from facecli.recognition.similarity import get_top_k_indices, iterate_chunks

# Up to either limit, an exhaustive search is faster than building an index.
MAX_EXACT_SCORES = 1.5e9
MAX_EXACT_QUERIES = 4000
IVF_CELL_COUNT = 512  # of the inverted file
IVF_PROBE_COUNT = 64
IVF_TRAINING_SIZE = 40 * IVF_CELL_COUNT  # Faiss requires at least 39 training vectors per cell
PQ_CODE_COUNT = 128  # the approximate number of 4-bit product quantization codes per embedding


def find_nearest_neighbors(
    embeddings: EmbeddingMatrix, variances: Array, query_indices: Array, candidate_indices: Array, count: int
) -> Array:
    """Return for each of `query_indices` up to `count` of `candidate_indices`, nearest first.

    Both index `embeddings`, (N, D). A candidate's value in `variances`, (N,), is added to its squared distances. An
    approximate search may omit or repeat neighbors.
    """
    # The nearest candidate maximizes its dot product with the query minus this bias.
    bias = (np.vecdot(embeddings, embeddings) + variances) / 2
    is_small = (
        len(query_indices) <= MAX_EXACT_QUERIES or len(query_indices) * len(candidate_indices) <= MAX_EXACT_SCORES
    )
    return (_search_exact if is_small else _search_approximate)(
        embeddings, bias, query_indices, candidate_indices, count
    )


def _search_exact(
    embeddings: EmbeddingMatrix, bias: Array, query_indices: Array, candidate_indices: Array, count: int
) -> Array:
    keys = embeddings if len(candidate_indices) == len(embeddings) else embeddings[candidate_indices]
    bias = bias[candidate_indices]
    neighbor_indices = []
    for chunk in iterate_chunks(len(query_indices), len(candidate_indices)):
        scores = embeddings[query_indices[chunk]] @ keys.T
        scores -= bias
        neighbor_indices.append(get_top_k_indices(scores, count))
    return candidate_indices[np.concatenate(neighbor_indices)]


def _search_approximate(
    embeddings: EmbeddingMatrix, bias: Array, query_indices: Array, candidate_indices: Array, count: int
) -> Array:
    import faiss

    dimensions = embeddings.shape[1]
    values_per_code = max(2, dimensions // PQ_CODE_COUNT)
    code_count = math.ceil(dimensions / values_per_code) + 1  # the last code holds the bias
    bias = bias - bias[candidate_indices].mean()

    def pad_embeddings(indices: Array, last_value: Array | float) -> Array:
        padded = np.zeros((len(indices), code_count * values_per_code), np.float32)
        padded[:, :dimensions] = embeddings[indices]
        padded[:, -1] = last_value
        return padded

    index = faiss.index_factory(
        code_count * values_per_code, f"IVF{IVF_CELL_COUNT},PQ{code_count}x4fs", faiss.METRIC_INNER_PRODUCT
    )
    sample = np.random.default_rng(0).choice(
        candidate_indices, min(IVF_TRAINING_SIZE, len(candidate_indices)), replace=False
    )
    index.train(pad_embeddings(sample, -bias[sample]))
    for batch in (candidate_indices[chunk] for chunk in iterate_chunks(len(candidate_indices), dimensions)):
        index.add_with_ids(pad_embeddings(batch, -bias[batch]), batch)
    faiss.extract_index_ivf(index).nprobe = IVF_PROBE_COUNT
    batches = (pad_embeddings(query_indices[chunk], 1) for chunk in iterate_chunks(len(query_indices), dimensions))
    neighbor_indices = np.concatenate([index.search(batch, count)[1] for batch in batches])
    return np.where(neighbor_indices < 0, query_indices[:, None], neighbor_indices)  # Faiss pads with -1
