"""Lets a script run undisturbed, while it changes no file, starts no program and sends nothing.

This guards against a training script's ordinary habits. It is no sandbox for hostile code.
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from simdist_calibration.capture.protection import files, hub, landlock, native, network, programs, trackers
from simdist_calibration.capture.protection.overlay import Overlay


def protect(scratch: Path) -> set[str]:
    """Protects this process and its forks for good. From now on only writes under `scratch` are real.

    Call it once, before importing Hugging Face's libraries. The set that it returns fills up with what was
    held back: paths, programs, trackers and hosts.
    """
    held_back: set[str] = set()
    scratch = scratch.resolve()
    temporary = scratch / "tmp"
    temporary.mkdir(parents=True, exist_ok=True)
    tempfile.tempdir = os.environ["TMPDIR"] = str(temporary)
    sys.dont_write_bytecode = True

    caches = hub.prepare_caches(scratch)
    overlay = Overlay(str(scratch), caches, held_back)
    landlock.allow_writes_only_in([str(scratch), "/dev", "/proc", *caches])
    native.redirect(overlay)
    trackers.silence(held_back)
    hub.hold_back(held_back)
    checks = (
        files.redirect(overlay) | programs.hold_back(held_back) | network.hold_back(str(scratch), held_back)
    )

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        # One hook for all, since Python calls it for every `id()`.
        if event in checks:
            checks[event](*arguments)

    sys.addaudithook(audit)
    return held_back
