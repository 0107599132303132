"""The system's Chromium, driven by Playwright."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def chromium(name="chromium-headless-shell"):
    """That build has the same engine, and takes half the CPU."""
    program = shutil.which(name)
    assert program, f"{name} is not on PATH; on Debian: apt-get install {name}"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        try:
            yield browser
        finally:
            browser.close()
