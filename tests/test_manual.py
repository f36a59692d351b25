"""The README and the docs: their commands run, their output is real, and their links lead somewhere."""

import importlib.util
import json
import re
import shlex
import shutil
from functools import cache
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from simdist.cli import application
from simdist.files.yaml_reader import parse

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
COMMAND = re.compile(
    r"^(?:\$ )?(?:\w+=\w+ )*(?:torchrun .*-m |(?:srun|mpirun) .*?)?(?:simdist|\./run) (.*)$", re.MULTILINE
)
FILE_NAME = re.compile(r"# (\S+\.(?:yaml|csv))\n")

# These need a GPU, or take minutes. Here they are only parsed; tests of their own run them.
ONLY_PARSED = ("calibrate", "validate --plot")

JOB = "model: resnet50\ncluster: {preset: aws-p3.16xlarge, nodes: %d}\n"
LLAMA = {"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 1024, "num_attention_heads": 8}
CALIBRATION = {"kind": "simdist-calibration", "version": 1}
USERS_FILES = {
    "job.yaml": JOB % 2,
    "before.yaml": JOB % 1,
    "after.yaml": JOB % 2,
    "train.yaml": JOB % 1,
    "config.json": json.dumps(LLAMA),
    "chats.jsonl": "".join(json.dumps({"input_ids": [1] * length}) + "\n" for length in range(100, 900, 8)),
    "small.csv": "forward_s,backward_s,param_bytes,output_bytes,batch\n0.01,0.02,4e6,1e6,8\n",
    "calibration.json": json.dumps(CALIBRATION),
    "operators.json": json.dumps(CALIBRATION),
    "calibrated/calibration.json": json.dumps(
        CALIBRATION | {"device": {"name": "Tesla T4", "listed_as": "t4"}}
    ),
}
USERS_LOGS = {
    "nccl.log": "nccl_tests.txt",
    "train.log": "log-megatron.txt",
    "sft.yaml": "trainer-trl.yaml",
    "accelerate.yaml": "trainer-accelerate.yaml",
}


def fenced(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def blocks(page, *languages):
    return [body for language, body in fenced(page) if language in languages]


def run(arguments):
    if arguments.startswith("capture") and not importlib.util.find_spec("torch"):
        pytest.skip("capturing needs PyTorch")
    result = CliRunner().invoke(application(), shlex.split(arguments, comments=True), catch_exceptions=False)
    assert result.exit_code == 0, f"simdist {arguments}\n{result.output}"
    return result.stdout


def only_parse(arguments):
    command, words = typer.main.get_command(application()), shlex.split(arguments, comments=True)
    while words and words[0] in getattr(command, "commands", ()):
        command = command.commands[words.pop(0)]
    command.make_context("simdist", words)


def shows(printed, shown):
    """Line for line, where `...` stands for any lines."""
    lines = (r"(?:.*\n)*?" if line == "..." else re.escape(line) + "\n" for line in shown.splitlines())
    return re.fullmatch("".join(lines), "".join(f"{line.rstrip()}\n" for line in printed.splitlines()))


@pytest.fixture(autouse=True)
def _in_a_users_folder(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    shutil.copytree(ROOT / "samples", "samples")
    page = getattr(request.node, "callspec", None) and request.node.callspec.params.get("page")
    written = re.findall(r"-o (\S+\.yaml)", page.read_text(encoding="utf-8")) if page else []
    for name in USERS_FILES.keys() - written:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(USERS_FILES[name])
    for name, sample in USERS_LOGS.items():
        shutil.copy(ROOT / "tests" / "importing" / "samples" / sample, name)


def pages_with(pattern, *languages):
    found = [page for page in PAGES if any(re.search(pattern, body) for body in blocks(page, *languages))]
    return pytest.mark.parametrize("page", found, ids=[page.name for page in found])


@pages_with(COMMAND, "sh", "console")
def test_the_commands_run_in_order_and_print_what_is_shown(page):
    printed = cache(run)
    for language, body in fenced(page):
        if name := FILE_NAME.match(body):
            Path(name[1]).write_text(body)
        elif language == "sh":
            for arguments in COMMAND.findall(body):
                only_parse(arguments) if arguments.startswith(ONLY_PARSED) else run(arguments)
        elif language == "console":
            for arguments, shown in re.findall(r"^\$ simdist (.*)\n((?:(?!\$ ).*\n)*)", body, re.MULTILINE):
                assert shows(printed(arguments), shown), f"simdist {arguments}\n{printed(arguments)}"


def test_these_checks_can_fail():
    with pytest.raises(Exception, match="No such option"):
        only_parse("calibrate links --quik")
    assert shows("a\nb \nc\n", "...\nb\n...\n")
    assert not any(shows("a\nb\nc\n", shown) for shown in ("a\nb\n", "a\nc\n", "c\n...\na\n"))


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


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings}
            assert anchor in anchors, f"{target}#{anchor}"
