"""Verification accuracy on LFW, with each embedder."""

from harness import DATA, print_metrics, run_and_load_metrics, run_benchmarks

LFW = DATA / "lfw"
OTHER_EMBEDDERS = ("faceid-small", "edgeface-base", "faceid")
COMMERCIAL_OPTIONS = ["--embedder", "sface", "--detector", "yunet"]


def benchmark_lfw():
    for options in [], ["--flip"], *(["--embedder", name] for name in OTHER_EMBEDDERS), COMMERCIAL_OPTIONS:
        metrics = run_and_load_metrics("verify-pairs", LFW / "pairs.txt", *options)
        print_metrics(
            f"LFW {' '.join(options)}",
            metrics,
            "cross_validated_accuracy",
            "accuracy",
            "auc",
            "eer",
            "tar_at_far_0.001",
            "no_verdict",
        )


run_benchmarks(benchmark_lfw)
