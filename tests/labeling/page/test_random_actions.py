"""Seeded random input in two tabs, with delays and failures, saves no decision about what was not on screen."""

import os
import random
import time
from pathlib import Path

from playwright.sync_api import expect
from werkzeug.wrappers import Response

from facecli.labeling.page import routes
from tests.labeling.page.page_server import create_embeddings, read_saved_labels

SEED = int(os.environ.get("FACECLI_TEST_SEED", "0"))
MIN_STEP_COUNT = 120
MAX_STEP_COUNT = 1000
MIN_SAVE_COUNT = 15
NAMES = ("Maria", "Carl", "Iris", "Uri")
COMMAND_KEYS = ("Control+Enter", "Control+Enter", "Delete", "Shift+Delete", "Control+z")
OTHER_KEYS = ("Alt+ArrowDown", "Alt+ArrowUp", "ArrowRight", "ArrowDown", "End", "Space", "Control+a", "Escape")
CLICK_TARGETS = ("#confirm", "#confirm", "#reject", "#ignore", "#restore", "#undo", "#select-all", "#next-list")
RECORDER_SCRIPT = Path(__file__).with_name("screen_recorder.js").read_text()
FIND_POINT_SCRIPT = """([selector, fraction]) => {
    const points = [...document.querySelectorAll(selector)].flatMap((element) => {
        const { x, y, width, height } = element.getBoundingClientRect();
        const point = [x + width / 2, y + height / 2];
        return element.contains(document.elementFromPoint(...point)) ? [point] : [];
    });
    return points[Math.floor(fraction * points.length)];
}"""


def perform_random_action(page, rng):
    def click_element(selector, click_count=1):
        if point := page.evaluate(FIND_POINT_SCRIPT, [selector, rng.random()]):
            page.mouse.move(*point)
            for count in range(1, click_count + 1):
                page.mouse.down(click_count=count)
                page.mouse.up(click_count=count)
                time.sleep(rng.choice([0, 0.15]))

    if page.evaluate("Boolean(document.querySelector('dialog[open]'))"):
        is_merge = page.evaluate("document.querySelector('#question[open] #accept')?.textContent === 'Merge'")
        if is_merge and rng.random() < 0.5:
            click_element("#accept", rng.choice([1, 2]))
        else:
            page.keyboard.press("Escape")
        return
    match rng.choice(["button", "button", "section", "face", "command", "command", "hold", "key", "name", "wait"]):
        case "button":
            click_element(rng.choice(CLICK_TARGETS), rng.choice([1, 2]))
        case "section":
            click_element("#sections button", rng.choice([1, 2]))
        case "face":
            click_element(".face", rng.choice([1, 1, 2]))
        case "command":
            key = rng.choice(COMMAND_KEYS)
            for _ in range(rng.choice([1, 2])):
                page.keyboard.press(key)
                time.sleep(rng.choice([0, 0.1]))
        case "hold":
            keys = rng.choice(COMMAND_KEYS).split("+")
            for key in (*keys, keys[-1], keys[-1]):
                page.keyboard.down(key)
                time.sleep(0.05)
            for key in keys:
                page.keyboard.up(key)
        case "key":
            page.keyboard.press(rng.choice(OTHER_KEYS))
        case "name":
            page.keyboard.type(rng.choice(NAMES) + rng.choice(["\n", "\n", "\n", ""]))
        case "wait":
            page.evaluate("dispatchEvent(new Event('focus'))")
            time.sleep(0.6)


def is_cause_of(event, request):
    """Return whether the screen at the input `event` showed the faces, identity and name of `request`."""
    identity = request.get("identity")
    if event["isRepeat"] or event["time"] > request["time"]:
        return False
    if request.get("isMerge"):
        return f"Merge {identity} into {request['name']}?" in event["question"]
    return (
        set(request.get("faces", ())) <= set(event["faces"])
        and (identity is None or event["title"] in (identity, f"Is this {identity}?"))
        and request.get("name", event["typedName"]) == event["typedName"]
    )


def test_random_input_saves_only_decisions_about_what_was_on_screen(start_page_server, open_page, monkeypatch):
    rng = random.Random(SEED)
    server = start_page_server(create_embeddings([30, 24, 12, 10, 8, 8, 6, 1, 1]))
    for face, name in zip((0, 30, 54, 66), NAMES, strict=True):
        server.apply("name", faces=[face], name=name)
    states_by_revision = {server.album.history.revision: dict(server.album.table.states)}
    saved_requests = []
    apply_action = routes.apply_action

    def record_action(album, media, request):
        previous_revision = album.history.revision
        response = apply_action(album, media, request)
        states_by_revision[album.history.revision] = dict(album.table.states)
        saved_requests.append((request, previous_revision))
        return response

    def disturb_request(request):
        time.sleep(network_rng.choice([0, 0, 0, 0.05, 0.3]) if "faces/" not in request.path else 0)
        return Response(status=500) if network_rng.random() < 0.08 else None

    monkeypatch.setattr(routes, "apply_action", record_action)
    pages = [open_page(server, {"width": 760, "height": 520}, RECORDER_SCRIPT) for _ in range(2)]
    network_rng = random.Random(SEED)
    server.intercept = disturb_request
    page = pages[0]
    for step in range(MAX_STEP_COUNT):
        if step >= MIN_STEP_COUNT and len(saved_requests) >= MIN_SAVE_COUNT:
            break
        if rng.random() < 0.15:
            page = rng.choice(pages)
        perform_random_action(page, rng)
    assert len(saved_requests) >= MIN_SAVE_COUNT

    # Each request has its own input event, at which its faces and identity had been on screen.
    for page in pages:
        expect(page.locator("#status")).not_to_have_text("Saving…")
        recording = page.evaluate("recording")
        events = iter(recording["inputs"])
        for request in recording["requests"]:
            assert request["action"] == "undo" or any(is_cause_of(event, request) for event in events), request
    # Each saved request found its faces as they were shown, and its identity present.
    for request, previous_revision in saved_requests:
        states = states_by_revision[previous_revision]
        for face in request.get("faces", ()):
            assert states.get(face) == states_by_revision[request["revision"]].get(face), request
        assert "identity" not in request or request["identity"] in {state.name for state in states.values()}, request
    # The file has rows only about the faces of those requests.
    faces = {0, 30, 54, 66}.union(*(request.get("faces", ()) for request, _ in saved_requests))
    assert {stem for stem, *_ in read_saved_labels()} <= {Path(server.album.embeddings.path[i]).stem for i in faces}
