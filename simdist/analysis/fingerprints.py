"""What an answer depends on besides its scenario: the files that it names, and simdist itself."""

import hashlib
from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
_NO_PART_OF_AN_ANSWER = ("cli", "views", "examples")


@cache
def build() -> str:
    """The version, with a digest of the code and the constants: installs from git share a version."""
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(_PACKAGE).as_posix() for path in _PACKAGE.rglob("[!.]*")):
        if name.endswith((".py", ".toml", ".csv", ".json")) and not name.startswith(_NO_PART_OF_AN_ANSWER):
            digest.update((_PACKAGE / name).read_bytes().replace(b"\r\n", b"\n"))
    return f"{import_module('simdist').__version__}+{digest.hexdigest()[:8]}"


def file_digest(name: str) -> str | None:
    """Of what a file holds, or None if there is no such file to read."""
    try:
        path = Path(name)
        status = path.stat()
        return (
            _digest(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) if path.is_file() else None
        )
    except (OSError, ValueError):
        return None


@lru_cache(maxsize=256)
def _digest(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
