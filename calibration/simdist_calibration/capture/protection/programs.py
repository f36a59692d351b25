"""Programs that the script starts seem to succeed, and are not run."""

import inspect
import os
import re
import subprocess
from pathlib import Path
from types import ModuleType
from typing import Any

from simdist_calibration.capture.importing import rebind, when_imported
from simdist_calibration.capture.protection.callers import AuditChecks, audited_module

# What libraries ask about the machine and the checkout. No pattern lets a shell's operators through.
_QUERY = re.compile(
    r"(uname|lscpu|nproc|sw_vers|getconf|whoami|which|file -b|sysctl -n|git (rev-parse|describe))( [\w./-]+)*"
    r"|hostname|ldconfig -p|git version|(git|cc|gcc|g\+\+|c\+\+|clang|nvcc) --version"
)


def hold_back(held_back: set[str]) -> AuditChecks:
    """Such a program prints nothing and exits with 0. Worker processes do run, as protected forks."""
    start, system = vars(subprocess.Popen)["_execute_child"], os.system
    signature = inspect.signature(start)

    def may_run(command: Any) -> bool:
        is_line = isinstance(command, str | bytes | os.PathLike)
        program, *rest = (os.fsdecode(command).split() if is_line else map(os.fsdecode, command)) or [""]
        is_plain = re.fullmatch(r"[\w./+-]+", program)
        if is_plain and _QUERY.fullmatch(" ".join([Path(program).name, *rest])) and "\n" not in str(command):
            return True
        held_back.add(f"the program {Path(program).name}")
        return False

    def start_child(*arguments: Any) -> None:
        call = signature.bind(*arguments)
        if not may_run(call.arguments["args"]):
            is_fed = call.arguments["p2cwrite"] != -1
            nothing = "/bin/cat >/dev/null" if is_fed else ":"
            call.arguments.update(args=nothing, shell=True, executable=None, cwd=None)
        start(*call.args)

    def refuse(program: Any, *_: Any) -> None:
        if audited_module() != "subprocess":
            raise PermissionError(f"a capture starts no other program: capture {program} itself")

    subprocess.Popen._execute_child = start_child  # type: ignore[attr-defined]
    rebind([(system, lambda command: system(command) if may_run(command) else 0)])
    for package in ("multiprocessing", "multiprocess"):
        when_imported(f"{package}.context", _always_fork)
    os.environ["JOBLIB_MULTIPROCESSING"] = "0"
    return {"os.exec": refuse, "os.posix_spawn": refuse}


def _always_fork(context: ModuleType) -> None:
    """A fresh interpreter would run the script again, unprotected."""
    context.SpawnProcess._Popen = context.ForkServerProcess._Popen = staticmethod(context.ForkProcess._Popen)
