"""The settings of face tracking.

A distance is in box sizes. A similarity is in decades of FMR above the embedder's verification threshold, so it means
the same for every embedder: 0 is a borderline match, and an impostor reaches 2 a hundred times less often.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrackerConfig:
    # Seconds between two full-frame detections. With 0, every frame is searched unless its pixels are unchanged.
    detection_interval: float = 0.2
    min_hits: int = 2  # the high-confidence detections that confirm a track; false detections seldom persist
    max_age: float = 1.0  # seconds without a detection after which a confirmed track ends
    tentative_max_age: float = 0.45  # the same for a track with fewer than `min_hits` hits

    # The Kalman filter's standard deviations, for the box's x, y and log size.
    measurement_std: tuple[float, float, float] = (0.1, 0.1, 0.12)
    initial_velocity_std: tuple[float, float, float] = (5.0, 5.0, 1.0)  # per second
    velocity_change_std: tuple[float, float, float] = (3.0, 3.0, 0.7)  # of the velocity's random walk over one second

    # Gating. A detection without a usable embedding must pass the first two; one that matches the track, the third.
    max_squared_mahalanobis: float = 16.3  # the 99.9th percentile of chi-squared with three degrees of freedom
    max_distance: float = 1.2  # from the predicted box
    max_matched_distance: float = 4.0

    # Appearance.
    min_similarity: float = 0.0  # to the track's pooled embedding; below it, a detection never extends the track
    # The same for the track's first usable embedding. In a dissolve, the pooled one can follow to the next identity.
    min_anchor_similarity: float = -1.0
    similarity_weight: float = 4.6  # 2 ln 10, which converts a similarity to the unit of the motion cost
    max_pooled_embeddings: int = 8  # a track's embedding is the weighted mean of this many, by highest quality

    # Reuse of a track's recent embedding, because embedding is the slowest stage on video.
    min_correlation: float = 0.85  # between thumbnails; fewer than 1 in 10,000 impostor pairs of ORL reach it
    embedding_ttl: float = 0.9  # seconds for which it is reused for a face whose thumbnail correlates
    low_quality_ttl: float = 0.9  # seconds for which a low-quality one is reused whatever the thumbnail

    verifies_frames: bool = False  # whether to fill `Tracks.verified_frames`, which keeps every embedding in memory
    min_verified_similarity: float = 2.0  # of a verified frame's face to the pooled embedding


# For masking, where a missed frame or an identity switch is a leak, and a split track costs nothing.
ANONYMIZATION_CONFIG = TrackerConfig(
    detection_interval=0,
    min_hits=1,
    min_similarity=1.0,
    min_anchor_similarity=0.0,
    embedding_ttl=0.15,
    low_quality_ttl=0,
    verifies_frames=True,
)
