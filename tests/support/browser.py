"""Opens a page in headless Chromium, and says what it drew, logged and asked the network for."""

import json
import re
import shutil
import subprocess
from typing import NamedTuple
from urllib.parse import unquote

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")

_FLAGS = (
    *("--headless", "--no-sandbox", "--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    # Whatever a page asks for is logged, and nothing leaves the machine.
    *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
    *("--enable-logging=stderr", "--virtual-time-budget=5000", "--dump-dom"),
)
_BY_THE_BROWSER = "not an origin"  # the initiator of its own requests, for updates and the like

# Appended to the page. A mark counts only if it has a size on the screen.
_PROBE = """<script>
setTimeout(() => {
  const plots = {};
  for (const plot of document.querySelectorAll(".plot")) {
    const paths = [...plot.querySelectorAll(".cartesianlayer .trace path")];
    const marks = paths.map(path => path.getBoundingClientRect());
    const words = [...plot.querySelectorAll("text")].map(text => text.textContent);
    plots[plot.id] = {marks: marks.filter(box => box.width && box.height).length, words};
  }
  const found = {plots, text: document.body.innerText};
  document.documentElement.textContent = `FOUND ${encodeURIComponent(JSON.stringify(found))} END`;
}, 2000);
</script>"""


class Visit(NamedTuple):
    marks: dict[str, int]  # by the id of each plot
    labels: dict[str, list[str]]
    text: str
    console: list[str]
    requests: list[str]


def visit(html, folder):
    page, net_log = folder / "page.html", folder / "net.json"
    page.write_text(html + _PROBE, encoding="utf-8")
    own = f"--user-data-dir={folder / 'profile'}", f"--log-net-log={net_log}"
    done = subprocess.run(
        [CHROMIUM, *_FLAGS, *own, page.as_uri()],
        capture_output=True,
        encoding="utf-8",
        timeout=300,
        check=True,
    )
    found = json.loads(unquote(re.search(r"FOUND (\S+) END", done.stdout)[1]))
    return Visit(
        marks={name: plot["marks"] for name, plot in found["plots"].items()},
        labels={name: plot["words"] for name, plot in found["plots"].items()},
        text=found["text"],
        console=[line for line in done.stderr.splitlines() if ":CONSOLE" in line],
        requests=_requests(json.loads(net_log.read_text(encoding="utf-8"))),
    )


def _requests(net_log):
    start = net_log["constants"]["logEventTypes"]["URL_REQUEST_START_JOB"]
    jobs = [event.get("params", {}) for event in net_log["events"] if event["type"] == start]
    return [job["url"] for job in jobs if job.get("initiator", _BY_THE_BROWSER) != _BY_THE_BROWSER]
