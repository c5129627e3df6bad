"""Retrieval of the photos that contain one or several identities, by label or by example."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from facecli.core.embeddings import Embeddings
from facecli.core.errors import FacecliError
from facecli.core.records import Faces, MediaItem
from facecli.pipeline.embedding_loader import EmbeddingLoader
from facecli.pipeline.identification import IdentificationConfig, identify_sources, require_enrolled
from facecli.recognition.identification import IdentificationResult
from facecli.recognition.quality_threshold import passes_quality_threshold
from facecli.recognition.retrieval import identify_examples, rank_cooccurrences


def retrieve_by_identity(
    sources: Sequence[Path], identity_names: Sequence[str], config: IdentificationConfig, loader: EmbeddingLoader
) -> tuple[Embeddings, IdentificationResult]:
    embeddings, result, enrolled = identify_sources(sources, config, loader)
    return rank_cooccurrences(embeddings, result, require_enrolled(identity_names, enrolled))


def retrieve_by_example(
    sources: Sequence[Path], examples: Sequence[Path], config: IdentificationConfig, loader: EmbeddingLoader
) -> tuple[Embeddings, IdentificationResult]:
    """Search for the main face of each example. Each identity among them is named after its first example's file."""
    for example in examples:
        example.stat()
    embeddings = loader.load(sources).drop_augmented()
    spec = embeddings.spec
    query_loader = replace(
        loader, pipeline=loader.pipeline.with_face_required(), runner=loader.runner.for_other_inputs(), output=None
    )
    queries = [query_loader.embed([MediaItem(str(example))], spec).faces[:1] for example in examples]
    for example, query in zip(examples, queries, strict=True):
        if not passes_quality_threshold(query, config.min_quality).any():
            raise FacecliError(f"{example}: {'face quality too low' if query else 'no face'} to search by")
    stems = [example.stem for example in examples]
    labels = stems if len(set(stems)) == len(stems) else list(map(str, examples))
    result, identities = identify_examples(
        embeddings, Faces.concat(queries).replace_columns(label=labels), config.threshold, config.min_quality
    )
    return rank_cooccurrences(embeddings, result, identities)
