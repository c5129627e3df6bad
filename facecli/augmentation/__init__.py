"""Data augmentation: photometric, geometric, occlusion and camera degradation."""
