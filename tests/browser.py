"""Debian's Chromium, driven by Playwright."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)

_OFFLINE = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update"


@contextlib.contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        pytest.skip("the browser tests need `chromium` on the PATH")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=_OFFLINE.split()) as browser,
    ):
        yield browser


@contextlib.contextmanager
def visiting(browser, url, outlives_server=False, **context):
    """A page that may log no error, open no dialog, and ask for nothing but its own figures."""
    troubles = []
    with browser.new_page(**context) as page:
        page.on("console", lambda line: line.type in ("error", "warning") and troubles.append(line.text))
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("dialog", lambda dialog: (troubles.append(dialog), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(url) or troubles.append(request))
        page.goto(url)
        yield page
    assert [x for x in troubles if not (outlives_server and "net::ERR_" in str(x))] == []
