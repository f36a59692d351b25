"""The README and the docs: their commands run, their output is real, and their links lead somewhere."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from simdist.cli import application
from simdist.files.yaml_reader import parse

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMAND = re.compile(
    r"^(?:\$ )?(?:\w+=\w+ )*(?:torchrun .*-m |(?:srun|mpirun) .*?)?(?:simdist|\./run) (.*)$", re.MULTILINE
)

# These need a GPU or the Hub, or take minutes. Here they are only parsed; tests of their own run them.
ONLY_PARSED = (
    "calibrate",
    "capture",
    "validate --plot",
    "plan plan-70b",
    "plan plan-experts",
    "import data.jsonl",
)

JOB = "model: resnet50\ncluster: {preset: aws-p3.16xlarge, nodes: %d}\n"
LLAMA = {"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 1024, "num_attention_heads": 8}
USERS_FILES = {
    "job.yaml": JOB % 2,
    "before.yaml": JOB % 1,
    "after.yaml": JOB % 2,
    "config.json": json.dumps(LLAMA),
    "my-runs.csv": "model.name,cluster.gpu,measured.step_s\nresnet50,t4,0.6\n",
    "small.csv": "forward_s,backward_s,param_bytes,output_bytes,batch\n0.01,0.02,4e6,1e6,8\n",
    "calibration.json": '{"kind": "simdist-calibration", "version": 1}',
    "calibrated/calibration.json": json.dumps(
        {"kind": "simdist-calibration", "version": 1, "device": {"name": "Tesla T4", "listed_as": "t4"}}
    ),
    "operators.json": '{"kind": "simdist-calibration", "version": 1}',
    "train.yaml": JOB % 1,
}
USERS_LOGS = {"nccl.log": "nccl_tests.txt", "train.log": "log-megatron.txt"}
USERS_LOGS |= {
    "my_axolotl.yml": "trainer-axolotl.yml",
    "sft.yaml": "trainer-trl.yaml",
    "accelerate.yaml": "trainer-accelerate.yaml",
}


def blocks(page, *languages):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return [body for language, body in fenced if language in languages]


def run(arguments):
    result = CliRunner().invoke(application(), shlex.split(arguments, comments=True), catch_exceptions=False)
    assert result.exit_code == 0, f"simdist {arguments}\n{result.output}"
    return result.output


def only_parse(arguments):
    command, words = typer.main.get_command(application()), shlex.split(arguments, comments=True)
    while words and words[0] in getattr(command, "commands", ()):
        command = command.commands[words.pop(0)]
    command.make_context("simdist", words)


@pytest.fixture(autouse=True)
def _in_a_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    for name, content in USERS_FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)
    for name, sample in USERS_LOGS.items():
        shutil.copy(ROOT / "tests" / "importing" / "samples" / sample, name)


def pages_with(pattern, *languages):
    found = [page for page in PAGES if any(re.search(pattern, body) for body in blocks(page, *languages))]
    return pytest.mark.parametrize("page", found, ids=[page.name for page in found])


@pages_with(COMMAND, "sh")
def test_the_commands_run_in_order(page):
    for arguments in COMMAND.findall("\n".join(blocks(page, "sh"))):
        only_parse(arguments) if arguments.startswith(ONLY_PARSED) else run(arguments)


def test_a_command_that_is_only_parsed_can_fail():
    with pytest.raises(Exception, match="No such option"):
        only_parse("calibrate links --quik")


@pages_with(r"simdist\.", "python")
def test_the_python_runs(page):
    names = {"simdist": __import__("simdist")}
    for body in (body for body in blocks(page, "python") if "simdist." in body):
        if "explore" in body:
            pytest.importorskip("anywidget")
        exec(body, names)


@pages_with(".", "yaml")
def test_the_yaml_parses(page):
    assert all(isinstance(parse(body, page.name), dict) for body in blocks(page, "yaml"))


def shown_outputs():
    """Those that follow their command, and that of the README's first command."""
    readme = PAGES[0]
    yield COMMAND.search(blocks(readme, "sh")[0])[1], blocks(readme, "text")[0]
    for body in (body for page in PAGES for body in blocks(page, "text") if body.startswith("$ ")):
        yield COMMAND.match(body)[1], body.partition("\n")[2]


@pytest.mark.parametrize(("arguments", "shown"), list(shown_outputs()), ids=lambda text: text[:20])
def test_the_output_that_is_shown_is_real(arguments, shown):
    printed = " ".join(run(arguments).split())
    for excerpt in shown.split("...\n"):
        assert " ".join(excerpt.split()) in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings}, (
                target
            )
