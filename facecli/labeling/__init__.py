"""The labeling page, XMP synchronization and erasure of an identity."""
