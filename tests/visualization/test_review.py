import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.helpers import BOX_COLUMNS, COLLINS_BOX, run_command, save_image, write_rows

SCRIPT_LABEL = "<script>document.title='hacked'</script><img src=x>"


@pytest.fixture
def page_path(collins_image):
    save_image(collins_image, "a.jpg")
    faces = [("Ann", 0.99), ("Ann", 0.6), (SCRIPT_LABEL, 0.9), ("unknown", 0.1), ("unknown", 0.4)]
    rows = [
        ["a.jpg", number, name, score, "", "ok", *COLLINS_BOX + number] for number, (name, score) in enumerate(faces)
    ]
    write_rows(
        "names.csv",
        ["path", "face", "label", "score", "top5", "status", *BOX_COLUMNS],
        [*rows, ["b.jpg", "", "", "", "", "unreadable: cut"]],
    )
    run_command("review-faces", "names.csv", "-o", "page.html")
    return Path("page.html")


def read_captions(path):
    return re.findall(r"<figcaption>(.*?)<", Path(path).read_text())


def test_cards_are_sorted_by_ascending_confidence_and_failures_are_listed(page_path):
    assert read_captions(page_path) == ["0.60", "0.99", "0.90", "0.40", "0.10"]
    assert "unreadable: cut" in page_path.read_text()
    assert "<script" not in page_path.read_text() and not re.findall(
        r'(?:src|href)="(?!data:|#)', page_path.read_text()
    )
    run_command("review-faces", "names.csv", "--most", 3, "-o", "short.html")
    assert read_captions("short.html") == ["0.60", "0.90", "0.40"]


def test_pair_errors_come_first_by_severity(collins_image):
    rows = [
        [save_image(collins_image, "a.jpg"), "a.jpg", *row]
        for row in ([1, 0.9, 1], [0, 0.5, 1], [0, 0.7, 1], [1, 0.2, 0])
    ]
    run_command(
        "review-faces", write_rows("scores.csv", ["path1", "path2", "same", "score", "match"], rows), "-o", "page.html"
    )
    assert read_captions("page.html") == ["0.700", "0.500", "0.200", "0.900"]


def test_each_cluster_has_its_own_section(embeddings_path):
    run_command("cluster-faces", embeddings_path, "-o", "clusters.csv")
    run_command("review-faces", "clusters.csv", "-o", "page.html")
    text = Path("page.html").read_text()
    assert text.count("<img") == 250 and text.count("<h2") > 30 and text.rindex("In no group") > text.rindex("Group ")


def test_browser_renders_labels_as_text(chromium, page_path):
    offline_flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
        "--no-first-run",
    ]
    command = [
        chromium,
        "--headless",
        "--disable-gpu",
        *offline_flags,
        "--user-data-dir=profile",
        "--dump-dom",
        page_path.absolute().as_uri(),
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    rendered_html = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert "<title>names.csv</title>" in rendered_html and "<bdi>&lt;script&gt;" in rendered_html
    assert len(re.findall(r"<img\b", rendered_html)) == 5
