import pytest
from playwright.sync_api import expect, sync_playwright

from tests.labeling.page.page_server import PageServer, create_embeddings

expect.set_options(timeout=30_000)  # in milliseconds; a busy machine can exceed the default of 5 s


@pytest.fixture
def start_page_server():
    """A function that starts a `PageServer`, which is stopped after the test."""
    servers = []

    def start(*arguments):
        servers.append(PageServer(*arguments))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def server(start_page_server):
    return start_page_server(create_embeddings())


@pytest.fixture(scope="package")
def browser(chromium):
    arguments = ["--no-proxy-server", "--disable-gpu"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=arguments) as browser,
    ):
        yield browser


@pytest.fixture(scope="package")
def browser_context(browser):
    return browser.new_context(viewport={"width": 1100, "height": 600}, has_touch=True)


@pytest.fixture
def open_page(browser_context, start_page_server):
    """A function that opens a server's page in a new tab. A script error or a request to another URL fails the test."""
    problems = []

    def open_tab(server, viewport=None, script=""):
        page = browser_context.new_page()
        if viewport:
            page.set_viewport_size(viewport)
        if script:
            page.add_init_script(script)
        page.on("pageerror", lambda error: problems.append(error.stack or error.message))
        page.on("request", lambda request: request.url.startswith(server.url) or problems.append(request.url))
        page.goto(server.url)
        expect(page.locator("#submit-name")).to_be_visible()  # until the first list loads, it is hidden but enabled
        expect(page.locator("#submit-name")).to_be_enabled()
        return page

    yield open_tab
    for page in browser_context.pages:
        page.close()
    assert not problems
