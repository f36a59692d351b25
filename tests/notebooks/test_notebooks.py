"""Every notebook runs from an empty folder, shows what it should, and answers to its controls."""

import importlib.util
import os
from pathlib import Path

import pytest

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
for module in ("anywidget", "ipykernel", "ipywidgets"):
    pytest.importorskip(module)

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
CALIBRATING = ROOT / "notebooks" / "6-calibrate-my-machine.ipynb"
FIGURE, WIDGET = "application/vnd.plotly.v1+json", "application/vnd.jupyter.widget-view+json"

KEEP_DISPLAYED = """
import IPython.display
displayed = []
def display(*results):
    displayed.extend(results)
    IPython.display.display(*results)
"""
MOVE_CONTROLS = """
from tests.support.controls import move_controls
print(move_controls([*displayed, *Out.values()]))
"""
MEASURE_LITTLE = """
from simdist_calibration.kernels import survey
survey.ON_A_CPU = survey.ON_A_CPU.halved().halved()
survey.QUICK = survey.Effort(0.0, 1e-4, 3)
"""


@pytest.fixture
def execute(tmp_path, tmp_path_factory, monkeypatch):
    """Runs cells in a new kernel, moves the controls, and gives the outputs and the number of moves."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "calibration")]))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):  # the user's own kernels and start-up files play no part
        monkeypatch.setenv(name, str(tmp_path_factory.mktemp("jupyter")))

    def executed(*sources):
        cells = [nbformat.v4.new_code_cell(source) for source in (KEEP_DISPLAYED, *sources, MOVE_CONTROLS)]
        notebook = nbformat.v4.new_notebook(cells=cells)
        nbclient.NotebookClient(notebook, timeout=300, kernel_name="python3").execute(cwd=str(tmp_path))
        *own, moving = notebook.cells
        return [output for cell in own for output in cell.outputs], int(moving.outputs[-1].text)

    return executed


def code_of(path):
    return [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


def shown(outputs, kind):
    return [output.data[kind] for output in outputs if kind in output.get("data", ())]


@pytest.mark.parametrize("path", [path for path in NOTEBOOKS if path != CALIBRATING], ids=lambda p: p.stem)
def test_a_notebook_runs_and_its_controls_change_its_figure(execute, path, tmp_path):
    outputs, moves = execute(*code_of(path))
    assert not [output.text for output in outputs if output.get("name") == "stderr"]
    assert not list(tmp_path.iterdir())
    if shown(outputs, WIDGET):
        assert moves >= 6
    else:
        assert shown(outputs, FIGURE) and all(figure["data"] for figure in shown(outputs, FIGURE))


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_calibrating_leaves_a_full_calibration_alone(execute, tmp_path):
    (tmp_path / "calibration.json").write_text("mine")
    outputs, _ = execute(MEASURE_LITTLE, *code_of(CALIBRATING))
    measured, predicted, *_ = (html for html in shown(outputs, "text/html") if "<table" in html)
    assert "quick-calibration.json" in measured and (tmp_path / "quick-calibration.json").exists()
    assert "1 thread" in predicted
    assert len(shown(outputs, FIGURE)[0]["data"][1]["y"]) == 5
    assert (tmp_path / "calibration.json").read_text() == "mine"


def test_without_pytorch_calibrating_says_how_to_install_it(execute):
    with pytest.raises(nbclient.exceptions.CellExecutionError, match=r"pip install '\.\[torch\]'") as caught:
        execute("import sys; sys.modules['torch'] = None", *code_of(CALIBRATING))
    assert "Traceback" not in str(caught.value)


@pytest.mark.parametrize(
    ("wiring", "complaint"),
    [
        ("slider.observe(lambda change: draw(change.new), 'value')", "ZeroDivisionError"),
        ("widgets.interactive_output(draw, {'size': slider})", "0 left the figure as it was"),
    ],
    ids=["raised", "swallowed"],
)
def test_a_callback_that_fails_at_one_value_fails_the_run(execute, wiring, complaint):
    source = f"""
import ipywidgets as widgets, plotly.graph_objects as go
slider, figure = widgets.SelectionSlider(options=[1, 2, 0]), go.FigureWidget(go.Scatter(x=[1], y=[1]))
def draw(size): figure.data[0].y = [1 / size]
{wiring}
widgets.VBox([slider, figure])
"""
    with pytest.raises(nbclient.exceptions.CellExecutionError, match=complaint):
        execute(source)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_kept_without_outputs(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    assert set(notebook.metadata) == {"kernelspec", "language_info"}
