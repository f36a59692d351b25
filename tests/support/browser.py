"""Opens a page in headless Chromium, and says what it drew, logged and asked the network for."""

import shutil
from typing import NamedTuple

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")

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


def visit(html, folder):
    file, console, requests = folder / "page.html", [], []
    file.write_text(html, encoding="utf-8")

    def refuse(route):
        requests.append(route.request.url)
        route.abort()

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=_NO_HOSTS).new_page()
        page.route(lambda url: url != file.as_uri(), refuse)
        page.route_web_socket(lambda _: True, lambda socket: requests.append(socket.url))
        page.on("console", lambda message: console.append(message.text))
        page.on("pageerror", lambda error: console.append(error.message))
        page.goto(file.as_uri(), timeout=300_000)
        page.wait_for_load_state("networkidle")  # alone, it can come while the page is still being drawn
        marks, labels = {}, {}
        for plot in page.locator(".plot").all():
            name = plot.get_attribute("id")
            marks[name] = plot.locator(".cartesianlayer .trace path").evaluate_all(_COUNT_VISIBLE)
            labels[name] = plot.locator("text").all_text_contents()
        return Visit(marks, labels, page.inner_text("body"), console, requests)
