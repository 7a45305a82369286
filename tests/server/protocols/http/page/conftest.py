import pytest

from tests.server.protocols import scene

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
# The page polls often, and its time limits pass only once a test has set `hurry`, then at once.
TIMERS = """{
    const real = setTimeout;
    window.setTimeout = (run, ms) => {
        if (ms < 5000) return real(run, ms === 2000 ? 200 : ms);
        return real(run, window.hurry ? 0 : 2 ** 30);
    };
}"""


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = scene.program("chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens the page. It may raise nothing, open no dialog, and ask no other server."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], has_touch=True)
    context.set_default_timeout(60_000)
    context.add_init_script(TIMERS)
    faults = []

    def open_page(server):
        url, page = f"http://{server.http_address}/", context.new_page()
        ours = url, f"blob:{url}", "data:"
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("request", lambda asked: asked.url.startswith(ours) or faults.append(asked.url))
        page.on("console", lambda line: "Security" in line.text and faults.append(line.text))
        page.goto(url)
        return page

    yield open_page
    context.close()
    assert faults == []
