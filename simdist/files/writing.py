"""The one way in which simdist writes a user's files: checked before the work, and whole or not at all."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from simdist.advice import spelled
from simdist.errors import refusal

SCENARIO_SUFFIXES = (".yaml", ".yml")
_OUR_MARK, _MARK_WITHIN_BYTES = b'<meta name="generator" content="simdist ', 300


def check_suffix(path: Path, *suffixes: str) -> None:
    """Refuses a name with none of these endings, and suggests the first."""
    if path.suffix.lower() not in suffixes:
        raise refusal(path, f"expected a name that ends in {suffixes[0]}")


def how_to_force() -> str:
    """The option or the argument that lets an output replace a file."""
    return spelled("--force", "force=True")


def check_output(path: Path, *, replace: bool, inputs: Iterable[Path]) -> None:
    """Refuses a file that could not or must not be written. None of `inputs` is replaced, under any name."""
    with writing(path):
        if (target := _target(path)).exists():
            status = path.stat()  # fails for `absent/../job.yaml`, which only seems to lead there
            if any(_is_same_file(status, source) for source in inputs):
                raise refusal(path, "it is one of the inputs; name another file")
            if not path.is_file():
                raise refusal(path, "not a file; name another")
            if not replace:
                raise refusal(path, f"it exists; name another file, or replace it with {how_to_force()}")
            path.open("a").close()  # renaming a draft would get round a file's being read-only
        tempfile.TemporaryFile(dir=target.parent).close()


def check_scenario_output(path: Path, *, force: bool, inputs: Iterable[Path]) -> None:
    """As `check_output`, for a file whose name must end like a scenario's."""
    check_suffix(path, *SCENARIO_SUFFIXES)
    check_output(path, replace=force, inputs=inputs)


def check_page_output(path: Path, *, force: bool, inputs: Iterable[Path]) -> None:
    """A page that simdist wrote can be made again, so it is replaced unasked."""
    check_suffix(path, ".html", ".htm")
    check_output(path, replace=force or _is_our_page(path), inputs=inputs)


def write_whole(content: str | bytes, path: Path) -> None:
    """Either the whole file takes the place of `path`, or `path` is untouched."""
    with writing(path):
        target = _target(path)
        draft = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            with draft.open("wb") as file:
                file.write(content.encode(errors="replace") if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, holder: str) -> Iterator[None]:
    """Keeps `path` for the block, or refuses it while another `holder` has it.

    The lock is the system's, so it ends with its process. A lock file that is left behind blocks nothing.
    """
    from filelock import FileLock, Timeout  # slow to load

    target = _target(path)
    lock_file = target.with_name(f".{target.name}.lock")
    with ExitStack() as stack:
        with writing(path):
            try:
                stack.enter_context(FileLock(lock_file, blocking=False))
            except Timeout:
                cause = f"another {holder} is writing it; wait for that to end, or name another file"
                raise refusal(path, cause) from None
        try:
            yield
        finally:
            with suppress(OSError):  # on Windows, releasing it removes it
                lock_file.unlink()


def unused(path: Path) -> Path:
    """`path`, or the first numbered name beside it that no file has."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(one for one in itertools.chain([path], numbered) if not one.exists())


def place_for_measurement(path: Path, *, force: bool, complete: bool) -> Path:
    """Where to write it: only a complete one, with `force`, replaces a file. Any other goes beside it."""
    return path if force and complete else unused(path)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the system's refusal into one line."""
    try:
        yield
    except OSError as error:
        raise refusal(path, f"cannot write it: {error.strerror or error}") from None


def _target(path: Path) -> Path:
    """The file that is written, so that a link stays a link."""
    return Path(os.path.realpath(path))


def _is_same_file(status: os.stat_result, path: Path) -> bool:
    try:
        return os.path.samestat(status, path.stat())
    except OSError:
        return False


def _is_our_page(path: Path) -> bool:
    """An empty file counts, since nothing would be lost."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as page:
            start = page.read(_MARK_WITHIN_BYTES)
    except OSError:
        return False
    return not start or _OUR_MARK in start
