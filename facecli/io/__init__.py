"""File formats (images, videos, tables, embeddings, models, XMP), atomic writes and output directories."""
