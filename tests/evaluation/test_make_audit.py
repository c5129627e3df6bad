"""make audit: the order of its commands, and the files that connect them."""

import re
from pathlib import Path

from tests.cli.test_makefile import run_make


def test_make_audit_scores_the_cleaned_list_and_passes_options_to_eval_scores(tmp_path):
    variables = [f"PHOTOS={tmp_path}/my photos", f"OUT={tmp_path}/out", f"VENV={tmp_path}/v", "OPTIONS=--far 0.01"]
    output = run_make("audit", *variables, "--dry-run").stdout
    steps = re.findall(r'v/bin/(?!python)(\S+) "?(/[^ ]+)', output)
    assert [(command, Path(source).name) for command, source in steps] == [
        ("embed", "my"),
        ("audit-faces", "faces.h5"),
        ("review-faces", "findings.csv"),
        ("make-pairs", "cleaned.csv"),
        ("verify-pairs", "pairs.csv"),
        ("eval-scores", "scores.csv"),
    ]
    assert f'"{tmp_path}/my photos"' in output and "det.png --far 0.01" in output
    assert "[train]" not in output
