"""A copy-on-write view of the file system: the real files, under what the script has written.

It calls `posix`, whose functions stay real when those of `os` are redirected here.
"""

# ruff: noqa: PTH118, PTH120 (pathlib is too slow for every `stat`)

import errno
import fcntl
import os
import posix
import shutil
import stat
import sys
from contextlib import suppress
from functools import lru_cache
from io import FileIO
from typing import Any

from simdist_calibration.capture.protection.callers import is_called_by

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MOST_LINKS = 40
_DEVICES = ("/dev/", "/proc/")
_RAM_DISK = "/dev/shm/"  # no device: people stage data and checkpoints there
# Not `Dataset.map`: a real run would reuse what it had computed with fake weights.
_DOWNLOADERS = (
    "huggingface_hub.file_download",
    "huggingface_hub._snapshot_download",
    "datasets.builder",
    "datasets.download",
    "datasets.load",
)


def os_error(number: int, path: str) -> OSError:
    """The error that the system gives under this number."""
    return OSError(number, os.strerror(number), path)


def _is_device(path: str) -> bool:
    return path.startswith(_DEVICES) and not path.startswith(_RAM_DISK)


def _kind(location: str | None) -> int:
    """The type of a file on disk, or 0 if there is none."""
    try:
        return stat.S_IFMT(posix.lstat(location).st_mode) if location else 0
    except OSError:
        return 0


def _make_folders(location: str) -> None:
    if not _kind(location):
        _make_folders(os.path.dirname(location))
        with suppress(FileExistsError):
            posix.mkdir(location)


def _location_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return posix.readlink(f"/proc/self/fd/{descriptor}")


class Overlay:
    """A *path* is the script's name for a file, as `resolve` gives it; a *location* is its place on disk."""

    def __init__(self, scratch: str, caches: list[str], held_back: set[str]) -> None:
        self._copies = f"{scratch}/files"
        self._writable = f"{scratch}/"
        self._caches = tuple(f"{cache}/" for cache in caches)
        self._held_back = held_back
        # Where the real content of a renamed path lies, so that renaming copies nothing; None if removed.
        self._origins: dict[str, str | None] = {}
        self._opened: dict[int, tuple[str, str]] = {}
        self._resolve_folder = lru_cache(maxsize=4096)(self._resolve)
        _make_folders(self._copies)

    def resolve(self, name: Any, dir_fd: int | None = None, follow: bool = True) -> str:
        """The path, absolute and without links, of a name or a descriptor. `follow` is for the last link."""
        name = self._path_of(name) if isinstance(name, int) else os.fsdecode(name)
        if not name:
            raise os_error(errno.ENOENT, name)
        if not name.startswith("/"):
            name = os.path.join(posix.getcwd() if dir_fd is None else self._path_of(dir_fd), name)
        return self._resolve(self.path_at(name), follow)

    def open(self, path: str, flags: int, mode: int) -> int:
        """As `os.open`."""
        is_written = flags & WRITING
        location = self.to_write(path, keep=not flags & os.O_TRUNC) if is_written else self.to_read(path)
        descriptor = posix.open(location, flags, mode)
        self._opened[descriptor] = (location, path)
        return descriptor

    def path_at(self, location: str) -> str:
        """The path whose copy this is, or else the location itself."""
        is_copy = f"{location}/".startswith(f"{self._copies}/")
        return (location.removeprefix(self._copies) or "/") if is_copy else location

    def is_writable(self, path: str) -> bool:
        """Whether writes to this path are real: in the scratch folder, to a device, or of a download."""
        return (
            f"{path}/".startswith(self._writable)
            or _is_device(f"{path}/")
            or (
                f"{path}/".startswith(self._caches)
                and self._original(path) == path
                and _kind(self._copies + path) in (0, stat.S_IFDIR)
                and is_called_by(*_DOWNLOADERS)
            )
        )

    def to_read(self, path: str) -> str:
        """The location of what the script should find at this path."""
        copy, original = self._copies + path, self._original(path)
        if original is None:
            return copy
        kind = _kind(copy)
        return original if not kind or kind == stat.S_IFDIR == _kind(original) else copy

    def to_write(self, path: str, keep: bool = True) -> str:
        """A location that is safe to change. The file is there if it exists, with its content if `keep`."""
        if self.kind(os.path.dirname(path)) != stat.S_IFDIR and not _is_device(path):
            raise os_error(errno.ENOENT, path)
        location = path if self.is_writable(path) else self._copies + path
        _make_folders(os.path.dirname(location))
        if location != path:
            self._held_back.add(path)
            original = self._original(path)
            if original and not _kind(location):
                self._copy(original, location, keep)
        return location

    def to_create(self, path: str) -> str:
        """The location for a file, folder or link that must not exist yet."""
        if self.kind(path):
            raise os_error(errno.EEXIST, path)
        self._resolve_folder.cache_clear()
        return self.to_write(path)

    def kind(self, path: str) -> int:
        """The file's type, such as `stat.S_IFDIR`, or 0 if there is none."""
        return _kind(self.to_read(path))

    def names(self, path: str) -> list[str]:
        """What a folder holds, real and written together."""
        names = posix.listdir(self.to_read(path))
        if _kind(self._copies + path):
            names += posix.listdir(self._copies + path)
        changed = [name for folder, name in map(os.path.split, list(self._origins)) if folder == path]
        gone = {name for name in changed if not self.kind(os.path.join(path, name))}
        return [name for name in dict.fromkeys(names + changed) if name not in gone]

    def is_untouched(self, path: str) -> bool:
        """Whether this folder holds just what the real one does. A change inside always copies the folder."""
        return self._original(path) == path and not _kind(self._copies + path)

    def remove(self, path: str, is_folder: bool) -> None:
        """Removes a file or an empty folder, with the errors of `os.remove` and `os.rmdir`."""
        self._check_removable(path, is_folder)
        (posix.rmdir if is_folder else posix.remove)(self.to_write(path, keep=False))
        self._forget(path)

    def rename(self, source: str, target: str) -> None:
        """As `os.replace`."""
        kind, original = self.kind(source), self._original(source)
        if not kind:
            raise os_error(errno.ENOENT, source)
        if source == target:
            return
        if self.kind(target):
            self._check_removable(target, kind == stat.S_IFDIR)
        stays = _kind(original) and not self.is_writable(source)
        if stays and self.is_writable(target):
            raise os_error(errno.EXDEV, source)  # `shutil.move` then copies
        is_unwritten_file = stays and kind == stat.S_IFREG and self.to_read(source) == original
        location = self.to_write(target, keep=False)
        posix.rename(self.to_write(source, keep=False), location)
        if is_unwritten_file:
            posix.remove(location)
        inside = {
            target + path.removeprefix(source): origin
            for path, origin in list(self._origins.items())
            if path.startswith(f"{source}/")
        }
        self._forget(source)
        self._forget(target)
        if stays:
            self._origins |= {target: original} | inside

    def _path_of(self, descriptor: int) -> str:
        """The location alone does not tell: a renamed folder still lies under its old name."""
        location = _location_of(descriptor)
        opened_at, path = self._opened.get(descriptor, ("", ""))
        return path if opened_at == location else location

    def _resolve(self, name: str, follow: bool = True) -> str:
        for _ in range(_MOST_LINKS):
            folder, last = os.path.split(name.rstrip("/"))
            if not last:
                return "/"
            path = os.path.normpath(os.path.join(self._resolve_folder(folder), last))
            if not follow or _is_device(path) or self.kind(path) != stat.S_IFLNK:
                return path
            name = os.path.join(os.path.dirname(path), posix.readlink(self.to_read(path)))
        raise os_error(errno.ELOOP, name)

    def _original(self, path: str) -> str | None:
        """The location of the real file that shows at this path, unless it was removed."""
        above = path
        while self._origins and above:
            if above in self._origins:
                origin = self._origins[above]
                return origin and origin + path.removeprefix(above)
            above = above.rpartition("/")[0]
        return path

    def _forget(self, path: str) -> None:
        """Hides the real files at and under this path."""
        self._resolve_folder.cache_clear()
        if not self.is_writable(path):
            for inside in [other for other in list(self._origins) if other.startswith(f"{path}/")]:
                del self._origins[inside]
            self._origins[path] = None

    def _check_removable(self, path: str, is_folder: bool) -> None:
        if not (kind := self.kind(path)):
            raise os_error(errno.ENOENT, path)
        if is_folder != (kind == stat.S_IFDIR):
            raise os_error(errno.ENOTDIR if is_folder else errno.EISDIR, path)
        if is_folder and self.names(path):
            raise os_error(errno.ENOTEMPTY, path)

    @staticmethod
    def _copy(original: str, location: str, keep: bool) -> None:
        kind = _kind(original)
        if kind == stat.S_IFDIR:
            posix.mkdir(location)
        elif kind == stat.S_IFLNK:
            posix.symlink(posix.readlink(original), location)
        elif kind:
            with FileIO(location, "w") as copy:
                if keep and kind == stat.S_IFREG:
                    with FileIO(original) as content:
                        shutil.copyfileobj(content, copy)
