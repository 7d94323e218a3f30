"""Opens a page in headless Chromium."""

from contextlib import contextmanager


@contextmanager
def new_page(chromium):
    """Chromium is started for each page, because Playwright's event loop would get in papermill's way."""
    from playwright.sync_api import sync_playwright  # A machine set up from a pack has none.

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(**chromium).new_context().new_page()
