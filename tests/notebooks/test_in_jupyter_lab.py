"""Sliders and figures in a real JupyterLab, on this machine, in headless Chromium."""

import os
from pathlib import Path

import pytest

import simdist

nbformat = pytest.importorskip("nbformat")
for module in ("anywidget", "ipywidgets", "jupyterlab", "playwright"):
    pytest.importorskip(module)

from benchmarks.sliders import run_in_lab  # noqa: E402
from tests.support.browser import needs_chromium  # noqa: E402

ROOT = Path(__file__).parents[2]
JOB = {"model": "alexnet", "cluster": {"gpu": "t4", "gpus_per_node": 1}}
LINKS = {rate: {"cluster.network.bandwidth": rate} for rate in ("1 Gb/s", "5 Gb/s")}
SIZES = [1, 2, 4]
CELLS = [
    f"import simdist\nsimdist.explore({JOB | {'compare': {'link': LINKS}}}, {SIZES})",
    f"simdist.plot(simdist.predict({JOB}))",
    "import plotly.graph_objects as go\ngo.Figure(go.Bar(y=[1]))",
]
HAS_CURVE = """rates => {
    const plot = document.querySelector(".jupyter-widgets .js-plotly-plot")
    return plot?.data?.length == 3 && plot._fullLayout.xaxis.type == "log"
        && rates.every((rate, index) => Math.abs(plot.data[1].y[index] / rate - 1) < 1e-6)
}"""


@needs_chromium
def test_the_curve_outlasts_a_reload_and_only_our_figures_lose_the_upload_button(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "calibration")]))
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, CELLS)], metadata=kernel)
    nbformat.write(notebook, tmp_path / "sliders.ipynb")

    def wait_for_curve(link):
        curve = simdist.scaling_curve(simdist.override(JOB, LINKS[link]), SIZES)
        page.wait_for_function(HAS_CURVE, arg=list(curve["samples_per_s"]))
        assert page.locator(".simdist-answers .mod-active").inner_text().strip() == link

    with run_in_lab(tmp_path / "sliders.ipynb") as page:
        page.wait_for_function("document.querySelectorAll('.modebar').length == 3")
        *ours, theirs = (
            set(bar.locator(".modebar-btn").evaluate_all("all => all.map(one => one.dataset.title)"))
            for bar in page.locator(".modebar").all()
        )
        uploads = {title for title in theirs if "share" in title.lower()}
        assert uploads and all(buttons and not buttons & uploads for buttons in ours)

        page.get_by_role("button", name="1 Gb/s").click()
        wait_for_curve("1 Gb/s")
        page.evaluate("async () => { await jupyterapp.commands.execute('docmanager:save') }")
        page.reload()
        wait_for_curve("1 Gb/s")
        page.locator(".noUi-handle").press("ArrowRight")
        wait_for_curve("5 Gb/s")
