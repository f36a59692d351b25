"""Sends Python's file calls through the overlay, and refuses any write that goes round them."""

# ruff: noqa: PTH116, PTH118 (these are the calls that pathlib is built on)

import _io
import errno
import os
import posix
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Self

from simdist_calibration.capture.importing import rebind
from simdist_calibration.capture.protection.callers import AuditChecks, audited_module
from simdist_calibration.capture.protection.overlay import WRITING, Overlay, os_error

_QUERIES = ("stat", "statvfs", "chdir", "listxattr", "getxattr")
_ATTRIBUTE_CHANGES = ("chmod", "chown", "utime", "chflags", "setxattr", "removexattr")


def redirect(overlay: Overlay) -> AuditChecks:
    """Replaces `open` and the functions of `os`, on which pathlib, shutil, logging and the like are built."""
    calls = _FileCalls(overlay)
    by_name: dict[str, Callable[..., Any]] = {
        **{name: partial(calls._query, name) for name in _QUERIES},
        **{name: partial(calls._change_attribute, name) for name in _ATTRIBUTE_CHANGES},
        **{name: getattr(calls, name) for name in vars(_FileCalls) if not name.startswith("_")},
        "lstat": partial(calls._query, "stat", follow_symlinks=False),
        "readlink": partial(calls._query, "readlink", follow=False),
        "unlink": calls.remove,
        "replace": calls.rename,
    }
    replaced = {getattr(posix, name): call for name, call in by_name.items() if hasattr(posix, name)}
    for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        able.update([replaced[call] for call in able if call in replaced])
    rebind([*replaced.items(), (_io.open, calls._open_file)], spared=["posix", "_io"])
    for method in vars(vars(tempfile)["_TemporaryFileCloser"]).values():  # it keeps `unlink` as a default
        if defaults := getattr(method, "__defaults__", None):
            method.__defaults__ = tuple(replaced.get(default, default) for default in defaults)

    def check(names: slice, *arguments: Any) -> None:
        if audited_module() not in (__name__, Overlay.__module__):
            for name in arguments[names]:
                if not isinstance(name, int) and not overlay.is_writable(overlay.resolve(name)):
                    raise PermissionError(errno.EACCES, "a capture cannot redirect this write", name)

    def check_open(name: Any, mode: str | None, flags: int) -> None:
        if flags & WRITING and audited_module() not in (__name__, Overlay.__module__):
            check(slice(1), name)

    changes = ("mkdir", "remove", "rmdir", "truncate", *_ATTRIBUTE_CHANGES)
    return {
        "open": check_open,
        **{f"os.{name}": partial(check, slice(1)) for name in changes},
        **{f"os.{name}": partial(check, slice(2)) for name in ("rename", "link")},
        "os.symlink": partial(check, slice(1, 2)),
    }


def _call_at(call: Callable[..., Any], location: str, name: Any, /, *arguments: Any, **options: Any) -> Any:
    """Errors name the file as the script did."""
    try:
        return call(location, *arguments, **options)
    except OSError as error:
        error.filename = name if isinstance(name, int) else os.fspath(name)
        raise


class _FileCalls:
    """Each public method stands for the function of `os` that has its name."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        overlay = self._overlay
        resolved = overlay.resolve(path, dir_fd, follow=not flags & (os.O_NOFOLLOW | os.O_EXCL))
        return _call_at(overlay.open, resolved, path, flags, mode)

    def access(self, path: Any, mode: int, **options: Any) -> bool:
        try:
            # A folder of the cluster's, or another user's, is as writable as any.
            return bool(self._query("access", path, mode & ~os.W_OK, **options))
        except OSError:
            return False

    def getcwd(self) -> str:
        return self._overlay.path_at(posix.getcwd())

    def listdir(self, path: Any = None) -> list[Any]:
        path = "." if path is None else path
        names = _call_at(self._overlay.names, self._overlay.resolve(path), path)
        return [os.fsencode(name) for name in names] if isinstance(path, bytes) else list(names)

    def scandir(self, path: Any = None) -> Any:
        path = "." if path is None else path
        folder = self._overlay.resolve(path)
        if self._overlay.is_untouched(folder):
            with suppress(OSError):  # the way there may lead through a written folder
                listing = posix.scandir(path)
                if os.path.samestat(posix.stat(path), posix.stat(folder)):
                    return listing
                listing.close()
        return _Listing(_Entry(path, folder, name) for name in self.listdir(path))

    def mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        posix.mkdir(self._overlay.to_create(self._overlay.resolve(path, dir_fd, follow=False)), mode)

    def mkfifo(self, path: Any, mode: int = 0o666, *, dir_fd: int | None = None) -> None:
        posix.mkfifo(self._overlay.to_create(self._overlay.resolve(path, dir_fd, follow=False)), mode)

    def symlink(self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: Any = None) -> None:
        posix.symlink(src, self._overlay.to_create(self._overlay.resolve(dst, dir_fd, follow=False)))

    def link(self, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None, **_: Any) -> None:
        overlay = self._overlay
        location = overlay.to_create(overlay.resolve(dst, dst_dir_fd, follow=False))
        posix.link(overlay.to_write(overlay.resolve(src, src_dir_fd)), location)

    def truncate(self, path: Any, length: int) -> None:
        is_open = isinstance(path, int)
        posix.truncate(path if is_open else self._overlay.to_write(self._overlay.resolve(path)), length)

    def remove(self, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(self._overlay.resolve(path, dir_fd, follow=False), is_folder=False)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(self._overlay.resolve(path, dir_fd, follow=False), is_folder=True)

    def rename(self, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
        resolve = partial(self._overlay.resolve, follow=False)
        self._overlay.rename(resolve(src, src_dir_fd), resolve(dst, dst_dir_fd))

    def _open_file(self, file: Any, *arguments: Any, **options: Any) -> Any:
        options["opener"] = options.get("opener") or partial(self.open, mode=0o666)
        return _io.open(file, *arguments, **options)

    def _query(self, call: str, /, path: Any, *arguments: Any, follow: bool = True, **options: Any) -> Any:
        if isinstance(path, int):
            return getattr(posix, call)(path, *arguments)
        follow = options.get("follow_symlinks", follow)
        location = self._overlay.to_read(self._overlay.resolve(path, options.pop("dir_fd", None), follow))
        return _call_at(getattr(posix, call), location, path, *arguments, **options)

    def _change_attribute(self, call: str, /, path: Any, *arguments: Any, **options: Any) -> None:
        """Leaves a real file as it is: its mode or its time is not worth a copy."""
        overlay = self._overlay
        resolved = overlay.resolve(path, options.pop("dir_fd", None), options.get("follow_symlinks", True))
        if not overlay.kind(resolved):
            raise os_error(errno.ENOENT, resolved)
        if overlay.is_writable(location := overlay.to_read(resolved)):
            getattr(posix, call)(location, *arguments, **options)


class _Entry:
    """An `os.DirEntry` of a folder that the script has changed."""

    def __init__(self, given: Any, folder: str, name: Any) -> None:
        self.name = name
        self.path = name if isinstance(given, int) else os.path.join(given, name)
        self._resolved = os.path.join(folder, os.fsdecode(name))

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._resolved, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_IFDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_IFREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_IFLNK, False)

    def is_junction(self) -> bool:
        return False

    def _is(self, kind: int, follow: bool) -> bool:
        try:
            return stat.S_IFMT(self.stat(follow_symlinks=follow).st_mode) == kind
        except OSError:
            return False


class _Listing(Iterator[_Entry]):
    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def close(self, *error: object) -> None:
        self._entries = iter(())

    __exit__ = close
