"""Fixtures that open local pages in headless Chromium. Import both into a test module."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

_EXECUTABLE_NAMES = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="module")
def browser():
    executable_path = next(filter(None, map(shutil.which, _EXECUTABLE_NAMES)), None)
    assert executable_path, f"None of {_EXECUTABLE_NAMES} is on PATH. launch/test.sh installs one."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=["--disable-gpu"])


@pytest.fixture
def browser_page(browser):
    """A page with empty storage. A script error, a dialog or a network request fails the test."""
    errors = []
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on(
            "request", lambda request: request.url.startswith("http") and errors.append(request)
        )
        yield page
    assert not errors
