"""A real browser, for the report and the servers' pages."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def browser(width=1280):
    """A page of the Chromium on PATH, which can reach only this machine."""
    flags = [*_FLAGS, "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags) as chromium,
    ):
        yield chromium.new_page(viewport={"width": width, "height": 900})
