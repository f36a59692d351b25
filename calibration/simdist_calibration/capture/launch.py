"""Reads the command that would start a training, into what its first rank would run."""

import os
import re
import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from unittest.mock import patch

from simdist.errors import ScenarioError, refusal, refusing

_USUAL_GPUS_PER_NODE = 8
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_DIRECTLY = "give the `python` or `torchrun` command that it runs, and the number of GPUs with --gpus"
_DESCRIBE = "cannot be captured: describe the job with the scenario keys software.framework and sync.sharding"
_WAYS_ROUND = {
    **dict.fromkeys(["deepspeed", "deepspeed.launcher.runner"], f"DeepSpeed {_DESCRIBE}"),
    **dict.fromkeys(["srun", "sbatch", "mpirun", "mpiexec", "horovodrun", "bash", "sh", "zsh"], _DIRECTLY),
    **dict.fromkeys(["uv", "poetry", "conda", "nohup"], _DIRECTLY),
}
_LAUNCHER_MODULES = {
    "torchrun": "torch.distributed.run",
    "accelerate": "accelerate.commands.accelerate_cli",
    "accelerate-launch": "accelerate.commands.launch",
}


@dataclass(frozen=True)
class Launch:
    """What rank 0 runs. `environment` holds only what is to be added to the caller's."""

    script: str
    is_module: bool = False
    arguments: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    gpus: int = 1
    gpus_per_node: int = 1
    interpreter: str | None = None
    is_distributed: bool = False


def read_launch(words: Sequence[str], gpus: int | None, gpus_per_node: int | None) -> Launch:
    """Reads a `python`, `torchrun` or `accelerate launch` command, or a script's name, and runs nothing.

    The counts given here win over the launcher's. Raises `ScenarioError` for any other command, a missing
    script, or GPUs that do not fill whole nodes.
    """
    variables, command = _split_variables(words)
    launch = _read_program(command)
    if launch.is_module and launch.script in _WAYS_ROUND:
        raise refusal(launch.script, _WAYS_ROUND[launch.script])
    nodes = per_node = None
    with patch.dict(os.environ, variables):  # launchers read their defaults from it
        if launch.is_module and launch.script.startswith("accelerate.commands."):
            launch, nodes, per_node = _read_accelerate(launch, gpus, gpus_per_node)
        elif launch.is_module and launch.script in ("torch.distributed.run", "torch.distributed.launch"):
            launch, nodes, per_node = _read_torchrun(launch)
        _check_script(launch)
    gpus, gpus_per_node = _count(gpus, gpus_per_node, nodes, per_node)
    is_distributed = launch.is_distributed or gpus > 1
    environment = variables | launch.environment
    environment.pop(_VISIBLE, None)
    if is_distributed:
        environment |= torchrun_environment(gpus, gpus_per_node)
    return replace(
        launch, environment=environment, gpus=gpus, gpus_per_node=gpus_per_node, is_distributed=is_distributed
    )


def interpreter_of(words: Sequence[str]) -> str | None:
    """The Python that a command names by its path, if it does. Unlike `read_launch`, this imports nothing."""
    return _read_program(_split_variables(words)[1]).interpreter


def torchrun_environment(gpus: int, gpus_per_node: int) -> dict[str, str]:
    """What torchrun sets for rank 0 (torch 2.13, distributed/elastic/agent/server/local_elastic_agent.py)."""
    return {
        **dict.fromkeys(["RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"], "0"),
        **dict.fromkeys(["WORLD_SIZE", "ROLE_WORLD_SIZE"], str(gpus)),
        "LOCAL_WORLD_SIZE": str(gpus_per_node),
        "GROUP_WORLD_SIZE": str(gpus // gpus_per_node),
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    }


def _split_variables(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    variables = {}
    for index, word in enumerate(words):
        if assignment := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", word, re.DOTALL):
            variables[assignment[1]] = assignment[2]
        elif word.startswith("-"):
            raise refusal(word, "expected a command, such as `python train.py`, or NAME=value before it")
        elif Path(word).name != "env":
            return variables, list(words[index:])
    raise refusal("--", "a command must follow, such as `python train.py`")


def _read_program(command: list[str]) -> Launch:
    program, *rest = command
    name = Path(program).name
    if re.fullmatch(r"python[\d.]*", name):
        if name != program and not shutil.which(program):
            raise refusal(program, "there is no such Python")
        return replace(_read_python(rest), interpreter=None if name == program else program)
    if name in _LAUNCHER_MODULES:
        return Launch(_LAUNCHER_MODULES[name], True, tuple(rest))
    if name in _WAYS_ROUND:
        raise refusal(name, _WAYS_ROUND[name])
    if name.endswith(".py"):
        return Launch(program, False, tuple(rest))
    # A console script, such as `trl`, is a Python file like any other.
    if path := shutil.which(program) or shutil.which(program, path=Path(sys.executable).parent):
        with Path(path).open("rb") as file:
            if re.match(rb"#!(.*python|/bin/sh\n'''exec')", file.read(512)):
                return Launch(path, False, tuple(rest))
    raise refusal(program, f"found no Python program of this name: {_DIRECTLY}")


def _read_python(words: list[str]) -> Launch:
    while words and words[0].startswith("-"):
        option = re.fullmatch(r"-[bBdEiIOPqRsSuvx]*(?:([cmWX])(.*))?", words[0])
        if not option or option[1] == "c" or words[0] == "-":
            raise refusal(f"python {words[0]}", "put the code in a file, and give `python FILE`")
        words = [option[2], *words[1:]] if option[2] else words[1:]
        if option[1] == "m" and words:
            return Launch(words[0], True, tuple(words[1:]))
        if option[1]:
            words = words[1:]
    if not words:
        raise refusal("python", "a script must follow, or -m and a module")
    return Launch(words[0], False, tuple(words[1:]))


def _parse(parser: ArgumentParser, words: Sequence[str], launcher: str) -> Namespace:
    try:
        with redirect_stderr(StringIO()) as complaint:
            return parser.parse_args(words)
    except SystemExit:
        raise refusal(launcher, complaint.getvalue().rpartition("error: ")[2].strip()) from None


def _launched(launch: Launch, options: Namespace) -> Launch:
    """The script that a launcher starts. torchrun and accelerate name these options alike."""
    script, arguments = options.training_script, options.training_script_args
    if options.no_python:
        inner = _read_program([script, *arguments])
        return replace(inner, interpreter=inner.interpreter or launch.interpreter)
    return replace(launch, script=script, is_module=options.module, arguments=tuple(arguments))


def _visible_gpus(ids: str | None = None) -> int | None:
    ids = os.environ.get(_VISIBLE) if ids in (None, "all") else ids
    return len(ids.split(",")) if ids else None


def _read_torchrun(launch: Launch) -> tuple[Launch, int, int | None]:
    """Also gives the nodes, and the GPUs of each unless the line leaves that to the machine."""
    from torch.distributed.run import get_args_parser, parse_min_max_nnodes

    parser = get_args_parser()
    is_legacy = launch.script == "torch.distributed.launch"
    if is_legacy:
        parser.add_argument("--use-env", "--use_env", action="store_true")
    options = _parse(parser, launch.arguments, "torchrun")
    if is_legacy and not options.use_env:
        options.training_script_args.insert(0, "--local-rank=0")
    try:
        _, nodes = parse_min_max_nnodes(options.nnodes)
        count = options.nproc_per_node
        per_node = _visible_gpus() if count in ("gpu", "auto") else int(count)
    except (ValueError, RuntimeError) as error:
        raise refusal("torchrun", f"--nnodes and --nproc-per-node must count GPUs: {error}") from None
    return replace(_launched(launch, options), is_distributed=True), nodes, per_node


def _read_accelerate(launch: Launch, gpus: int | None, gpus_per_node: int | None) -> tuple[Launch, int, int]:
    """Follows `launch_command` of accelerate 1.16, commands/launch.py, up to where it starts processes."""
    if not find_spec("accelerate"):
        raise refusal("accelerate", "is not installed: run pip install accelerate")
    accelerate = import_module("accelerate.commands.launch")

    words = launch.arguments
    if launch.script.endswith("_cli"):
        if words[:1] != ("launch",):
            raise refusal("accelerate", "only `accelerate launch` starts a training")
        words = words[1:]
    with patch("sys.argv", ["accelerate", *words]):  # where its parser looks for the flags that were given
        options = _parse(accelerate.launch_command_parser(), words, "accelerate launch")
    # It counts the GPUs of the machine, which are the cluster's and not those of this one.
    visible = _visible_gpus(options.gpu_ids) or gpus_per_node or min(gpus or 1, _USUAL_GPUS_PER_NODE)
    try:
        with patch("torch.cuda.device_count", return_value=visible), patch.object(accelerate, "logger"):
            is_counted = options.num_processes is not None
            options, config, _ = accelerate._validate_launch_command(options)
        if not is_counted and config is None:
            options.num_processes = visible * options.num_machines
        if options.use_deepspeed or options.use_megatron_lm:
            raise refusal("accelerate", f"{'DeepSpeed' if options.use_deepspeed else 'Megatron'} {_DESCRIBE}")
        if options.cpu or options.use_cpu or options.tpu:
            raise refusal("accelerate", "this launch is for CPUs or TPUs, and a capture is of GPUs")
        is_distributed = options.multi_gpu or options.use_fsdp
        if config is not None and not is_distributed:
            options.num_processes = options.num_machines = 1  # whatever they say, it starts one process
        environment = _accelerate_environment(options, is_distributed)
    except ScenarioError:
        raise
    except Exception as error:  # a bad configuration raises errors of many types
        raise refusal("accelerate launch", str(error)) from None
    nodes = options.num_machines
    if options.num_processes % nodes:
        raise refusal("accelerate launch", f"{options.num_processes} processes do not fill {nodes} machines")
    launch = replace(_launched(launch, options), environment=environment, is_distributed=is_distributed)
    return launch, nodes, options.num_processes // nodes


def _accelerate_environment(options: Namespace, is_distributed: bool) -> dict[str, str]:
    accelerate = import_module("accelerate.utils.launch")

    # No rendezvous takes place, so it needs no address and no free port.
    alone = Namespace(**vars(options) | {"num_machines": 1, "main_process_port": None})
    if is_distributed:
        with patch.object(accelerate, "is_port_in_use", return_value=False):
            environment = accelerate.prepare_multi_gpu_env(alone)
    else:
        _, environment = accelerate.prepare_simple_launcher_cmd_env(alone)
    return {name: value for name, value in environment.items() if os.environ.get(name) != value}


def _count(
    gpus: int | None, gpus_per_node: int | None, nodes: int | None, launched_per_node: int | None
) -> tuple[int, int]:
    if any(count is not None and count < 1 for count in (gpus, gpus_per_node, nodes, launched_per_node)):
        raise refusal("--gpus", "the numbers of GPUs and of nodes must be at least 1")
    if gpus is None and nodes is not None:
        if not (each := launched_per_node or gpus_per_node):
            raise refusal("--gpus", "is needed, since the launcher would use as many GPUs as it finds")
        gpus = nodes * each
    gpus = gpus or 1
    if nodes == launched_per_node == 1:  # a line for one process says nothing of the nodes
        launched_per_node = None
    per_node = min(gpus, gpus_per_node or launched_per_node or _USUAL_GPUS_PER_NODE)
    if gpus % per_node:
        raise refusal("--gpus", f"{gpus} GPUs do not fill nodes of {per_node}: change it or --gpus-per-node")
    return gpus, per_node


def _check_script(launch: Launch) -> None:
    if not launch.is_module:
        path = Path(launch.script)
        if not (path.is_file() or (path / "__main__.py").is_file()):
            raise refusal(path, "there is no such script")
    elif launch.interpreter is None:  # another Python has other packages
        package = launch.script.partition(".")[0]  # looking any deeper would run the user's code
        folders = [str(Path.cwd()), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        with refusing(launch.script):
            if not (package and (PathFinder.find_spec(package, folders) or find_spec(package))):
                raise ValueError("there is no such module")
