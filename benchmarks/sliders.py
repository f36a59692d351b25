"""Moves a notebook's sliders in JupyterLab, in headless Chromium, and times each redraw."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.cases import ROOT

_PATIENCE_S = 120
_IDLE = ".jp-Notebook-ExecutionIndicator[data-status=idle]"
_NO_HOSTS = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
_OFFLINE = [
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
    "--LabApp.news_url=",
]
# Presses the right arrow on a slider. Gives the milliseconds to the first frame with the new figure,
# and to that with the last of its words.
_MOVE = """async handle => {
    const box = handle.closest(".jp-OutputArea-output"), frame = () => new Promise(requestAnimationFrame)
    const said = [...box.querySelectorAll(".widget-html-content")].at(-1), words = () => said.textContent
    let isRewritten = false  // the new words may be the same as the old
    new MutationObserver(() => isRewritten = true).observe(said, {childList: true})
    const marks = () => [...box.querySelectorAll(".cartesianlayer path, .cartesianlayer text, .legend text")]
        .map(mark => mark.getAttribute("d") ?? mark.textContent).join()
    const isDrawn = () => box.querySelector(".cartesianlayer .trace path") && marks() != before
    const isSaid = () => isRewritten && !words().trim().endsWith("...")
    const before = marks(), start = performance.now()
    handle.dispatchEvent(new KeyboardEvent("keydown", {key: "ArrowRight", bubbles: true}))
    const until = async isDone => {
        while (!isDone()) {
            if (performance.now() - start > 60000) throw Error("the slider redrew nothing")
            await frame()
        }
        await frame()
        return performance.now() - start
    }
    return [await until(() => isDrawn() || words().includes("no figure")), await until(isSaid)]
}"""


class Redraw(NamedTuple):
    figure_s: float  # from the key's press until it is on the screen
    words_s: float
    cpu_s: float  # of the kernel, the server and the browser, which paints without a GPU


def redraws(notebook: str) -> list[Redraw]:
    """Takes each slider to its right end, so that no setting recurs."""
    with run_in_lab(Path(shutil.copy(ROOT / "notebooks" / f"{notebook}.ipynb", "."))) as page:
        page.locator(".jupyter-widgets .cartesianlayer .trace path").first.wait_for(state="attached")
        page.locator(_IDLE).wait_for()
        page.set_viewport_size({"width": 1400, "height": 900})
        return [redraw for handle in page.locator(".noUi-handle").all() for redraw in _moves(handle)]


@contextmanager
def run_in_lab(notebook: Path) -> Iterator[Any]:
    """A playwright page of the notebook, whose cells have been set running. Lab writes in its folder."""
    from playwright.sync_api import sync_playwright

    with _jupyter_lab(notebook.resolve()) as url, sync_playwright() as playwright:
        chromium = shutil.which("chromium") or shutil.which("chromium-browser")
        browser = playwright.chromium.launch(executable_path=chromium, args=_NO_HOSTS)
        page = browser.new_page(viewport={"width": 1400, "height": 3000})  # Lab draws only cells in view
        page.set_default_timeout(1000 * _PATIENCE_S)
        page.goto(url)
        page.locator(_IDLE).wait_for()
        page.wait_for_timeout(3000)  # Lab drops cells that are run while it is still setting the kernel up
        page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
        yield page


def _moves(handle: Any) -> Iterator[Redraw]:
    handle.evaluate("handle => handle.scrollIntoView()")
    while float(handle.get_attribute("aria-valuenow")) < float(handle.get_attribute("aria-valuemax")):
        time.sleep(1)  # for what the last move left to do
        before_s = _cpu_s()
        figure_ms, words_ms = handle.evaluate(_MOVE)
        yield Redraw(figure_ms / 1000, words_ms / 1000, _cpu_s() - before_s)


def _cpu_s() -> float:
    total_s = 0.0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total_s += sum(child.cpu_times()[:4])
    return total_s


@contextmanager
def _jupyter_lab(notebook: Path) -> Iterator[str]:
    """The notebook's address, on a server that has none of the user's settings."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex()
    folders = dict.fromkeys(
        ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"), str(notebook.with_suffix(""))
    )
    options = ["--ip=127.0.0.1", f"--port={port}", "--no-browser", "--allow-root", "--expose-app-in-browser"]
    command = [sys.executable, "-m", "jupyterlab", *options, "--ServerApp.port_retries=0", *_OFFLINE]
    environment = os.environ | folders | {"JUPYTER_TOKEN": token}
    with subprocess.Popen(command, cwd=notebook.parent, env=environment, stderr=subprocess.DEVNULL) as server:
        try:
            while not _is_listening(port):
                if server.poll() is not None:
                    raise ChildProcessError("JupyterLab did not start; it is in the extra `notebooks`")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/lab/tree/{notebook.name}?token={token}"
        finally:
            server.terminate()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
