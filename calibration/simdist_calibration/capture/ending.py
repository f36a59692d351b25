"""How the script's process ends. It never unwinds, so the script's last words, such as a save, never run."""

import os
import sys
import traceback
from pathlib import Path
from typing import NoReturn

FOLDER = "SIMDIST_CAPTURE_FOLDER"  # the variable that names where the process leaves these files:
READY, RESULT, NOTES, REFUSAL, NEEDS_RANK = "ready", "capture", "notes", "refusal", "needs-rank"

DESCRIBE = "describe the job in a scenario"  # the usual way round a refusal

_OURS = (f"{os.sep}torch{os.sep}", f"{os.sep}simdist_calibration{os.sep}", "<frozen")


def leave(name: str, content: bytes = b"") -> None:
    """Writes one of the files."""
    Path(os.environ[FOLDER], name).write_bytes(content)


def end(status: int = 0) -> NoReturn:
    """At once."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def refuse(cause: str) -> NoReturn:
    """Ends the capture with a message that names the cause and the way round it."""
    leave(REFUSAL, cause.encode())
    end()


def caller() -> str:
    """The file and line, outside PyTorch, that led here."""
    frames = (
        one for one in reversed(traceback.extract_stack()) if not any(part in one.filename for part in _OURS)
    )
    return next((f"{Path(one.filename).name}:{one.lineno}" for one in frames), "the script")
