"""Take the README's screenshot of the labeling page, with ORL's faces. It needs Chromium.

Usage: python recipes/labeling_page_screenshot.py OUTPUT
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright
from samples import list_orl_images

from facecli.io.tables import write_table

with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
    list_path = Path(directory, "photos.txt")
    labels_path = Path(directory, "labels.csv")
    list_path.write_text("".join(f"{path}\n" for path in list_orl_images()[:90]))
    path_by_identity = {path.parent.name: path for path in list_orl_images()[:30]}
    write_table(
        labels_path, ["path", "label"], ([str(path), f"Subject {name[1:]}"] for name, path in path_by_identity.items())
    )
    command = [sys.executable, "-m", "facecli", "label-faces", list_path, "--labels", labels_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1120, "height": 540})
        page.goto(server.stdout.readline().strip())
        confirm_button = page.get_by_role("button", name=re.compile(r"^Confirm \d+$"), disabled=False)
        confirm_button.click()
        page.get_by_text("Confirmed").wait_for()
        confirm_button.wait_for()
        page.mouse.move(0, 0)
        page.screenshot(path=sys.argv[1])
        server.terminate()
