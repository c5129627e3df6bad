"""The labeling page in Chromium."""

import os
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect
from werkzeug.wrappers import Response

from tests.helpers import parse_box, read_rows
from tests.labeling.page.page_server import IMAGE_SIZE, LABELS_PATH, create_embeddings, read_saved_labels

HTML_NAME = "=<img src=x>"
PHONE_VIEWPORT = {"width": 390, "height": 700}


@pytest.fixture
def named_server(server):
    """Ann and Bob have one confirmed face each, and 4 and 3 suggestions."""
    server.apply("name", faces=[0], name="Ann")
    server.apply("name", faces=[5], name="Bob")
    return server


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def expect_status(page, message):
    expect(page.get_by_role("status")).to_have_text(message)


def expect_list(page, title, face_count, fits_viewport=True):
    """Wait until the list `title` is open with `face_count` faces, and ready for actions.

    If `fits_viewport`, also wait for every thumbnail, because a bulk action omits a face whose image has not loaded.
    """
    expect(page.locator("h1")).to_have_text(title)
    expect(page.locator(".face")).to_have_count(face_count)
    expect(page.locator("#submit-name")).to_be_enabled()
    if fits_viewport:
        expect(page.locator("#toolbar")).not_to_contain_text(" of ")  # as in "Confirm 3 of 4"


def fail_requests(server, suffix):
    server.intercept = lambda request: Response(status=500) if request.path.endswith(suffix) else None


def delay_saves(server):
    """Block each save until the returned event is set."""
    may_continue = threading.Event()
    server.intercept = lambda request: (
        None if request.method == "GET" or may_continue.wait(60) else Response(status=500)
    )
    return may_continue


def send_focus_event(page):
    page.evaluate("dispatchEvent(new Event('focus'))")


def test_keyboard_labels_an_album(server, open_page):
    server.apply("name", faces=[9, 10], name="Abe")
    page = open_page(server)
    expect_list(page, "Is this Abe?", 1)
    page.keyboard.press("Alt+ArrowDown")
    expect_list(page, "Cluster 1", 5)
    expect(page.locator(".face").first).to_have_accessible_name("a0.png, 2020-12-31 00:00")
    page.keyboard.type(f" {HTML_NAME}\n")  # the space selects the first face
    expect_status(page, f"Named 1 face {HTML_NAME}")
    expect_list(page, f"Is this {HTML_NAME}?", 4)
    assert not page.locator("img[src=x]").count()
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Delete")
    expect_list(page, f"Is this {HTML_NAME}?", 3)
    page.keyboard.press("Control+Enter")
    expect_status(page, f"Confirmed 3 faces as {HTML_NAME}")
    expect_list(page, "Is this Abe?", 1)
    page.keyboard.press("Alt+ArrowDown")
    expect_list(page, "Cluster 2", 4)
    page.keyboard.type("Bob\n")
    expect_list(page, "Is this Abe?", 1)
    page.keyboard.press("Shift+Delete")
    expect_status(page, "Ignored 1 face")
    page.keyboard.press("Control+z")
    expect_status(page, "Undone: Ignored 1 face")
    expect_list(page, "Is this Abe?", 1)
    assert [label for _, label, _ in read_saved_labels()] == ["Abe"] * 2 + [f"'{HTML_NAME}"] * 5 + ["Bob"] * 4


@pytest.mark.parametrize("slip", ["double click", "held key", "doubled key"])
def test_repeated_confirmation_does_not_reach_the_next_list(named_server, open_page, slip):
    page = open_page(named_server)
    expect(get_button(page, "Confirm 4")).to_be_enabled()
    if slip == "double click":
        get_button(page, "Confirm 4").click()
        expect(get_button(page, "Confirm 3")).to_be_enabled()
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)
    elif slip == "held key":
        page.keyboard.down("Control")
        page.keyboard.down("Enter")
        expect(get_button(page, "Confirm 3")).to_be_enabled()
        page.keyboard.down("Enter")
    else:  # the second key comes 100 ms after the next list, however busy the machine is
        page.evaluate(
            """new MutationObserver(() => setTimeout(() => document.body.dispatchEvent(
                new KeyboardEvent("keydown", { key: "Enter", ctrlKey: true, bubbles: true })), 100)
            ).observe(document.querySelector("h1"), { childList: true })"""
        )
        page.keyboard.press("Control+Enter")
        expect(page.get_by_role("status")).to_contain_text("Nothing was changed")
    expect(get_button(page, "Confirm 3")).to_be_enabled()
    assert len(read_saved_labels()) == 6


def test_typing_runs_no_command_and_does_not_follow_to_another_list(named_server, open_page):
    page = open_page(named_server)
    page.keyboard.type("Maria Carl Jukin-Pru")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_label("Name", exact=True)).to_have_value("Maria Carl Jukin-Pru")
    get_button(page, "Bob, 3 faces to confirm").click()
    expect_list(page, "Is this Bob?", 3)
    expect(page.get_by_label("Name", exact=True)).to_have_value("")
    assert len(read_saved_labels()) == 2


def test_name_that_is_being_typed_keeps_its_list_open(server, open_page):
    page = open_page(server)
    expect(get_button(page, "Name 5")).to_be_enabled()
    may_continue = delay_saves(server)
    page.keyboard.type("Ann\nB")
    may_continue.set()
    expect(page.locator("#empty")).to_be_visible()
    page.keyboard.type("ob\n")
    expect(page.get_by_role("status")).to_contain_text("Nothing was changed")
    assert {label for _, label, _ in read_saved_labels()} == {"Ann"}


def test_decision_goes_to_the_shown_person_after_a_failed_load(named_server, open_page):
    page = open_page(named_server)
    fail_requests(named_server, "state")
    with page.expect_response(lambda response: "key=Bob" in response.url):  # a failed poll also shows the alert
        get_button(page, "Bob, 3 faces to confirm").click()
    expect(page.get_by_role("alert")).to_contain_text("not loaded")
    named_server.intercept = None
    get_button(page, "Confirm 4").click()
    expect_list(page, "Is this Bob?", 3)
    expect(page.get_by_role("alert")).to_be_hidden()
    assert read_saved_labels()[2:] == [(f"a{number}", "Ann", "yes") for number in range(1, 5)]


def test_two_tabs_reject_stale_actions_and_undo_their_own(named_server, open_page):
    first_page = open_page(named_server)
    second_page = open_page(named_server)
    expect_list(second_page, "Is this Ann?", 4)
    get_button(second_page, "Select all").click()
    get_button(second_page, "Ignore 4").click()
    expect_list(second_page, "Is this Bob?", 3)
    send_focus_event(first_page)
    expect(first_page.get_by_text("This list has changed")).to_be_visible()
    get_button(first_page, "Confirm 4").click()
    expect(first_page.get_by_role("alert")).to_contain_text("Not saved: the labels of these faces have changed")
    expect(get_button(first_page, "Undo")).to_be_hidden()
    get_button(first_page, "Open the next list").click()
    get_button(first_page, "Confirm 3").click()
    expect_status(first_page, "Confirmed 3 faces as Bob")
    second_page.reload()
    get_button(second_page, "Undo").click()
    expect_list(second_page, "Is this Ann?", 4)
    assert [label for _, label, _ in read_saved_labels()] == ["Ann"] + ["Bob"] * 4


def test_keys_during_a_save_are_queued(named_server, open_page):
    page = open_page(named_server)
    expect(get_button(page, "Confirm 4")).to_be_enabled()
    may_continue = delay_saves(named_server)
    for key in "Delete", "Shift+Delete", "Delete", "Control+z", "Control+Enter":
        page.keyboard.press(key)
    may_continue.set()
    expect_status(page, "Confirmed 1 face as Ann")
    expect_list(page, "Is this Ann?", 1)
    assert [verdict for *_, verdict in read_saved_labels()[2:]] == ["no", "ignore", "yes"]


def test_person_list_moves_one_face_renames_all_and_asks_before_a_merge(named_server, open_page):
    named_server.apply("confirm", faces=[1, 2], identity="Ann")
    named_server.apply("reject", faces=[4], identity="Ann")
    page = open_page(named_server)
    get_button(page, "Ann, 3 faces").click()
    expect_list(page, "Ann", 3)
    page.keyboard.type("Bob\n")
    expect_status(page, "Named 1 face Bob")
    expect_list(page, "Ann", 2)
    page.get_by_label("Order of the faces").select_option("date")
    expect(page.locator(".face")).to_have_text(["2020-12-29", "2020-12-30"])
    get_button(page, "Select all").click()
    page.keyboard.type("Zoë\n")
    expect_list(page, "Zoë", 2)
    assert ("a4", "Zoë", "no") in read_saved_labels()
    for answer in "Cancel", "Merge":
        assert ("a1", "Zoë", "yes") in read_saved_labels()
        get_button(page, "Rename or merge").click()
        page.get_by_role("dialog").get_by_role("button", name="Bob").click()
        expect(page.get_by_role("alertdialog")).to_contain_text("Merge Zoë into Bob?")
        page.get_by_role("alertdialog").get_by_role("button", name=answer).click()
    expect_list(page, "Bob", 4)
    expect_status(page, "Merged Zoë into Bob (2 faces)")


def test_search_finds_a_person_and_an_ignored_face_is_restored(named_server, open_page):
    named_server.apply("name", faces=[9, 10, 11], name="Zoë Lee")
    named_server.apply("ignore", faces=[12])
    page = open_page(named_server)
    get_button(page, "Ignored, 1 face").click()
    get_button(page, "Restore 1").click()
    expect_status(page, "Restored 1 face")
    expect_list(page, "Is this Ann?", 4)
    page.keyboard.press("Control+k")
    page.keyboard.type("lee zoe")
    expect(page.locator("#sections button")).to_have_count(1)
    page.keyboard.press("Enter")
    expect_list(page, "Zoë Lee", 3)


def test_faces_are_named_and_drawn_in_their_photo(named_server, open_page):
    page = open_page(named_server)
    page.locator(".face[data-id='1']").dblclick()
    dialog = page.get_by_role("dialog")
    get_button(dialog, "Confirm").click()
    expect(dialog.get_by_role("status")).to_have_text("Confirmed 1 face as Ann")
    expect(dialog.get_by_label("Name of face 1")).to_have_value("Ann")
    get_button(dialog, "Ignore").focus()
    page.keyboard.type("Ann Lee")
    expect(dialog.get_by_label("Name of face 1")).to_have_value("Ann Lee")
    bounds = page.locator("#canvas").bounding_box()
    scale = bounds["width"] / IMAGE_SIZE[0]
    page.mouse.move(bounds["x"] + 140 * scale, bounds["y"] + 90 * scale)
    page.mouse.down()
    page.mouse.move(bounds["x"] + 100 * scale, bounds["y"] + 30 * scale, steps=3)
    page.mouse.up()
    page.keyboard.type(f"{HTML_NAME}\n")
    expect(dialog.get_by_label("Name of face 2")).to_have_value(HTML_NAME)
    assert parse_box(read_rows(LABELS_PATH)[-1]) == pytest.approx([99.5, 29.5, 139.5, 89.5], abs=0.5)
    expect(page.locator("#new-face")).to_be_hidden()  # hiding it moves the buttons below it
    get_button(dialog, "Remove").click()
    expect(page.locator(".box")).to_have_count(1)
    page.keyboard.press("Escape")
    get_button(page, "Photos without a face, 1 photo").click()
    expect(page.locator(".face[data-id='-1']")).to_be_focused()
    page.keyboard.press("Enter")
    expect(get_button(dialog, "Add a face")).to_be_enabled()
    get_button(dialog, "Add a face").press("Enter")
    for key in "ArrowRight", "Shift+ArrowDown", "Enter":
        page.keyboard.press(key)
    page.keyboard.type("Cy\n")
    expect(dialog.get_by_role("status")).to_have_text("Added 1 face, named Cy")
    assert read_saved_labels()[2:] == [("a1", "Ann", "yes"), ("empty", "Cy", "yes")]
    assert parse_box(read_rows(LABELS_PATH)[-1]) == pytest.approx([66.6, 45, 96.6, 76.6])


def test_long_list_on_a_phone_keeps_actions_and_errors_visible(start_page_server, open_page):
    server = start_page_server(create_embeddings([210, 3]))
    page = open_page(server, PHONE_VIEWPORT)
    get_button(page, "Select all").tap()
    get_button(page, "Ignore 210").tap()
    expect(page.get_by_role("alertdialog")).to_contain_text("have not been on screen")
    page.keyboard.press("Enter")  # Cancel has the focus
    get_button(page, "Select none").tap()
    page.keyboard.type("Ann\n")
    expect(page.locator("h1")).to_have_text("Is this Ann?")
    assert 0 < len(read_saved_labels()) <= 28
    get_button(page, "Undo").tap()
    expect_list(page, "Cluster 1", 200, fits_viewport=False)
    page.locator("#show-more").scroll_into_view_if_needed()
    scroll_top = page.locator("#scroller").evaluate("element => element.scrollTop")
    page.locator("#show-more").tap()
    expect(page.locator(".face")).to_have_count(210)
    assert page.locator("#scroller").evaluate("element => element.scrollTop") == scroll_top > 0
    tile = page.locator(".face").nth(195)
    expect(tile.locator("img")).to_have_js_property("complete", True)
    tile.tap()
    fail_requests(server, "change")
    get_button(page, "Ignore 1").tap()
    for element in page.get_by_role("alert"), page.locator("#ignore"), page.locator("#name"):
        expect(element).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]
    get_button(page, "Lists").tap()
    get_button(page, "Cluster 2, 3 faces").tap()
    expect_list(page, "Cluster 2", 3)


def test_box_is_drawn_by_touch(server, open_page):
    page = open_page(server, PHONE_VIEWPORT)
    get_button(page, "See photo").tap()
    expect(page.locator(".box")).to_have_count(1)
    bounds = page.locator("#canvas").bounding_box()
    scale = bounds["width"] / IMAGE_SIZE[0]
    session = page.context.new_cdp_session(page)
    events = [("touchStart", (100, 30)), ("touchMove", (115, 60)), ("touchMove", (140, 90)), ("touchEnd",)]
    start_time = time.time()
    for index, (event_type, *points) in enumerate(events):
        touch_points = [{"x": bounds["x"] + x * scale, "y": bounds["y"] + y * scale} for x, y in points]
        timestamp = start_time + 0.016 * index  # the velocity of a fling, at any machine load
        parameters = {"type": event_type, "touchPoints": touch_points, "timestamp": timestamp}
        session.send("Input.dispatchTouchEvent", parameters)
    page.get_by_label("Name of the new face").fill("Cy")
    get_button(page, "Add").tap()
    expect(page.get_by_label("Name of face 2")).to_have_value("Cy")
    assert parse_box(read_rows(LABELS_PATH)[0]) == pytest.approx([99.5, 29.5, 139.5, 89.5], abs=1)


def test_unreadable_photos_are_marked_and_a_video_face_shows_its_time(start_page_server, open_page):
    embeddings = create_embeddings()
    seconds = np.full((len(embeddings), 3), np.nan)
    seconds[4] = 65.5
    os.remove("album/a0.png")
    Path("album/a1.png").copy("album/a2.png")
    page = open_page(start_page_server(replace(embeddings, faces=embeddings.faces.replace_columns(seconds=seconds))))
    expect(page.locator(".face")).to_have_text(["Photo unavailable", "", "Photo unavailable", "", "▶ 1:05"])
    expect(page.locator("#unreadable")).to_contain_text("2 images cannot be shown (album/a")
    expect(page.locator("#unreadable")).to_contain_text("run embed again")


def test_errors_clear_when_repaired_and_lost_decisions_are_offered(named_server, open_page):
    page = open_page(named_server)
    older_content = LABELS_PATH.read_bytes()
    get_button(page, "Confirm 4").click()
    expect_list(page, "Is this Bob?", 3)
    LABELS_PATH.write_text("no header\n")
    page.keyboard.type("Cy\n")
    expect(page.get_by_role("alert")).to_contain_text("Not saved: labels.csv")
    expect(page.get_by_label("Name", exact=True)).to_have_value("Cy")
    LABELS_PATH.write_bytes(older_content + b"gone.png,,,,,Di\n")
    send_focus_event(page)
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator("#warnings")).to_contain_text("1 row matches no face")
    get_button(page, "Restore them").click()
    expect_status(page, "Restored your decisions about 4 faces")
    expect(page.locator("#lost")).to_be_hidden()
    assert len(read_saved_labels()) == 7
    named_server.stop()
    get_button(page, "Confirm 3").click()
    expect(page.get_by_role("alert")).to_contain_text("label-faces does not answer")
