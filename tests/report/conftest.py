import shutil

import pytest

from runner.__main__ import main


@pytest.fixture(scope="module")
def browser():
    # Imported here, so that the other tests of this folder run where there is no browser.
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "These tests need chromium on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, tmp_path):
    """Runs a verb and opens its page, which lies apart from the run. It may log nothing and fetch nothing."""
    page, problems, file = browser.new_page(viewport={"width": 1280, "height": 900}), [], tmp_path / "page.html"
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: request.url == file.as_uri() or problems.append(request.url))

    def open_page(*arguments):
        assert main([*map(str, arguments), "-o", str(file)]) == 0
        page.goto(file.as_uri())
        return page

    yield open_page
    page.close()
    assert problems == []
