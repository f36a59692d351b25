"""What an answer depends on besides its scenario: the files that it names, and simdist itself."""

import hashlib
import json
import time
from collections.abc import Callable
from functools import cache, lru_cache, wraps
from pathlib import Path
from typing import TypeVar

from simdist.files.versions import RELEASE

T = TypeVar("T")
Files = dict[str, str | None]  # digests, by path

_PACKAGE = Path(__file__).parent.parent
_NO_PART_OF_AN_ANSWER = ("cli", "views", "examples")
_COARSEST_CLOCK_S = 2  # of a file system. A newer file could change again, and keep its time stamp


@cache
def build() -> str:
    """The version, with a digest of the code and the constants: installs from git share a version."""
    return f"{RELEASE}+{sources_digest(_PACKAGE)}"


def sources_digest(package: Path) -> str:
    """Of the code and the constants in a package's folder."""
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(package).as_posix() for path in package.rglob("[!.]*")):
        if name.endswith((".py", ".toml", ".csv", ".json")) and not name.startswith(_NO_PART_OF_AN_ANSWER):
            digest.update((package / name).read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:8]


def file_digest(name: str) -> str | None:
    """A digest of what a file holds, or None if there is no such file to read."""
    try:
        path = Path(name)
        if path.is_dir():  # `model.hf_config` may name a model's folder
            path /= "config.json"
        status = path.stat()
        version = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        digest = _digest if time.time() - status.st_mtime > _COARSEST_CLOCK_S else _digest.__wrapped__
        return digest(path, *version) if path.is_file() else None
    except (OSError, ValueError):
        return None


def until_changed(read: Callable[[Path], T]) -> Callable[[Path], T]:
    """Keeps what `read` made of the last few files, for as long as they hold the same. Never alter that."""
    kept = lru_cache(maxsize=8)(lambda path, _digest: read(path))

    @wraps(read)
    def reading(path: Path) -> T:
        digest = file_digest(str(path))
        return kept(path, digest) if digest else read(path)

    return reading


def files_in(value: object) -> Files:
    """The files that JSON values name. A loaded scenario's paths are absolute."""
    if isinstance(value, str):
        digest = file_digest(value) if Path(value).is_absolute() else None
        return {value: digest} if digest else {}
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return {path: digest for part in parts for path, digest in files_in(part).items()}


def digest_of(value: object) -> str:
    """A digest of JSON values, in which a file counts by what it holds and not by where it lies."""
    text = json.dumps(value, sort_keys=True)
    for path, digest in files_in(value).items():
        text = text.replace(json.dumps(path), str(digest))
    return hashlib.sha256(text.encode()).hexdigest()


@lru_cache(maxsize=256)
def _digest(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
