"""Coverage of the confidence intervals of eval-scores, on simulated scores whose true error rates are known."""

from collections import defaultdict

import numpy as np
from scipy.stats import norm

from facecli.evaluation.confidence_intervals import Dyads
from facecli.evaluation.score_evaluation import estimate_fnmr_at_fmr

GENUINE_MEAN = 4.0  # both classes have unit variance, and impostor scores have mean 0
# The fractions of the variance that come from a genuine pair's identity, an impostor pair's dyad, and its identities.
GENUINE_IDENTITY_VARIANCE = 0.5
DYAD_VARIANCE = 0.4
IMPOSTOR_IDENTITY_VARIANCE = 0.2


def simulate_pairs(photo_counts, impostor_count, rng):
    """Return the scores and identities of all genuine pairs, and those of `impostor_count` random impostor pairs."""
    identity_count = len(photo_counts)
    genuine = np.repeat(np.arange(identity_count), photo_counts * (photo_counts - 1) // 2)
    genuine_scores = rng.normal(GENUINE_MEAN, np.sqrt(1 - GENUINE_IDENTITY_VARIANCE), len(genuine))
    genuine_scores += rng.normal(0, np.sqrt(GENUINE_IDENTITY_VARIANCE), identity_count)[genuine]

    impostors = np.sort(rng.choice(identity_count, (2 * impostor_count, 2), p=photo_counts / photo_counts.sum()))
    impostors = impostors[impostors[:, 0] != impostors[:, 1]][:impostor_count]
    impostor_scores = rng.normal(0, np.sqrt(1 - DYAD_VARIANCE - IMPOSTOR_IDENTITY_VARIANCE), len(impostors))
    impostor_scores += rng.normal(0, np.sqrt(DYAD_VARIANCE), (identity_count, identity_count))[*impostors.T]
    impostor_scores += rng.normal(0, np.sqrt(IMPOSTOR_IDENTITY_VARIANCE / 2), identity_count)[impostors].sum(axis=1)
    return genuine_scores, np.column_stack([genuine, genuine]), impostor_scores, impostors


def measure_coverage(photo_counts, impostor_count, fmr, trial_count, *, use_identities=True):
    """Return the fraction of trials in which each rate's interval contains its true value, at the true FMR `fmr`."""
    rng = np.random.default_rng(0)
    threshold = norm.isf(fmr)
    fnmr = norm.cdf(threshold - GENUINE_MEAN)
    hits = defaultdict(list)
    for _ in range(trial_count):
        genuine_scores, genuine, impostor_scores, impostors = simulate_pairs(photo_counts, impostor_count, rng)
        genuine_dyads, impostor_dyads = (
            Dyads.from_identities(identities if use_identities else np.arange(identities.size).reshape(-1, 2))
            for identities in (genuine, impostors)
        )
        fixed_fmr_estimate = estimate_fnmr_at_fmr(genuine_scores, genuine_dyads, impostor_scores, impostor_dyads, fmr)
        for name, estimate, expected in (
            ("fmr", impostor_dyads.estimate_rate(impostor_scores >= threshold), fmr),
            ("fnmr", genuine_dyads.estimate_rate(genuine_scores < threshold), fnmr),
            ("fnmr_at_fmr", fixed_fmr_estimate, fnmr),
        ):
            hits[name].append(estimate.low <= expected <= estimate.high)
    return {name: float(np.mean(values)) for name, values in hits.items()}


if __name__ == "__main__":
    for description, photo_counts in {
        "10 people with 20 photos": np.full(10, 20),
        "40 people with 10 photos": np.full(40, 10),
        "200 people with 4 photos": np.full(200, 4),
        "100 people with 2 to 52 photos": 2 + 50 // np.arange(1, 101),
    }.items():
        for fmr in 0.01, 0.001:
            for use_identities in True, False:
                coverage = measure_coverage(photo_counts, 10_000, fmr, 300, use_identities=use_identities)
                print(
                    f"{description}, FMR {fmr}, by {'identity' if use_identities else 'pair'}: {coverage}", flush=True
                )
