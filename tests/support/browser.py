"""Opens a page in headless Chromium, and says what it drew, logged and asked the network for."""

import shutil
from contextlib import contextmanager
from typing import NamedTuple

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")

LAPTOP = {"viewport": {"width": 1366, "height": 768}}
PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}
TABLET = PHONE | {"viewport": {"width": 1024, "height": 768}}

# The browser's own requests, for updates and the like, belong to no page and so pass no route.
_NO_HOSTS = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
_COUNT_VISIBLE = """paths => paths.map(path => path.getBoundingClientRect())
    .filter(box => box.width && box.height).length"""


class Visit(NamedTuple):
    marks: dict[str, int]  # by the id of each plot, those that have a size on the screen
    labels: dict[str, list[str]]
    text: str
    console: list[str]  # uncaught errors too
    requests: list[str]  # for anything but the page; none is let through


@contextmanager
def opened(html, folder, device=LAPTOP):
    """The page on a device, with the lists of what it logs and what it requests."""
    file, console, requests = folder / "page.html", [], []
    file.write_text(html, encoding="utf-8")

    def refuse(route):
        requests.append(route.request.url)
        route.abort()

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=_NO_HOSTS).new_page(**device)
        page.route(lambda url: url != file.as_uri(), refuse)
        page.route_web_socket(lambda _: True, lambda socket: requests.append(socket.url))
        page.on("console", lambda message: console.append(message.text))
        page.on("pageerror", lambda error: console.append(error.message))
        page.goto(file.as_uri(), timeout=300_000)
        # Alone, this can come while the page is still being drawn.
        page.wait_for_load_state("networkidle", timeout=300_000)
        yield page, console, requests


def visit(html, folder):
    with opened(html, folder) as (page, console, requests):
        marks, labels = {}, {}
        for plot in page.locator(".plot").all():
            name = plot.get_attribute("id")
            marks[name] = plot.locator(".cartesianlayer .trace path").evaluate_all(_COUNT_VISIBLE)
            labels[name] = plot.locator("text").all_text_contents()
        return Visit(marks, labels, page.inner_text("body"), console, requests)


def swipe_up(page, x, y, distance=150):
    """A finger, as the screen would report it: a page may keep it from scrolling."""
    session = page.context.new_cdp_session(page)
    steps = [("touchMove", [{"x": x, "y": y - moved}]) for moved in range(15, distance + 1, 15)]
    for kind, points in [("touchStart", [{"x": x, "y": y}]), *steps, ("touchEnd", [])]:
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        page.evaluate("new Promise(requestAnimationFrame)")
