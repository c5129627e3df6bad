"""The embedder record, alignment, quality estimation, whitening, and one importer per weight format."""
