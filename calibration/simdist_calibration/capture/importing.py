"""Patches libraries without importing them, since a script uses few of those that might need it."""

import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


def when_imported(name: str, patch: Callable[[ModuleType], None]) -> None:
    """Patches the module now if it is loaded, and otherwise just after it is first imported.

    A module's patches run once, in the order given, and before its importer sees it.
    """
    if (module := sys.modules.get(name)) is not None:
        patch(module)
        return
    _waiting.setdefault(name, []).append(patch)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def rebind(replacements: Iterable[tuple[object, object]], spared: Sequence[str] = ()) -> None:
    """Replaces each (old, new) in every loaded module but the `spared`, so `from m import f` follows too."""
    pairs = {id(old): (old, new) for old, new in replacements}
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name not in spared:
            names = object.__getattribute__(module, "__dict__")  # `vars` would wake a lazy module
            names.update({key: pairs[id(old)][1] for key, old in list(names.items()) if id(old) in pairs})


def find_behind(finder: MetaPathFinder, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """What the finders after this one in `sys.meta_path` find."""
    others = sys.meta_path[sys.meta_path.index(finder) + 1 :]
    return next(filter(None, (other.find_spec(name, path) for other in others)), None)


class _PatchingFinder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = find_behind(self, name, path) if name in _waiting else None
        if spec and spec.loader:
            spec.loader = _PatchingLoader(spec, spec.loader)
        return spec


class _PatchingLoader(Loader):
    def __init__(self, spec: ModuleSpec, loader: Loader) -> None:
        self._spec, self._loader = spec, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        for patch in _waiting.pop(self._spec.name, []):
            patch(sys.modules.get(self._spec.name, module))  # a lazy package puts another in its place


_FINDER = _PatchingFinder()
