"""The stages from media to faces, and loading, identifying and verifying embeddings from any input."""
