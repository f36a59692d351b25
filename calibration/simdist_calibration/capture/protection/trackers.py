"""Experiment trackers accept every call, and record nothing."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import metadata
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from inspect import isfunction
from types import ModuleType
from typing import Any, Self

from simdist_calibration.capture.importing import find_behind, rebind, when_imported

_REPLACED = (
    *("aim", "clearml", "codecarbon", "comet_ml", "dagshub", "dvclive", "litlogger", "mlflow"),
    *("neptune", "neptune_scale", "swanlab", "trackio", "weave"),
)


def silence(held_back: set[str]) -> None:
    """Weights & Biases runs in its own disabled mode. Other installed trackers import as stand-ins."""
    os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false")
    when_imported("wandb", partial(_disable_wandb, held_back))
    sys.meta_path.insert(0, _StandInImporter(held_back))


def _disable_wandb(held_back: set[str], wandb: ModuleType) -> None:
    if not hasattr(wandb, "init"):  # a folder of old runs, which has the package's name
        return
    original = wandb.init

    def init(*arguments: Any, **options: Any) -> Any:
        held_back.add("wandb")
        return original(*arguments, **options | {"mode": "disabled"})

    rebind([(original, init), (wandb.login, lambda *_, **__: True)])


class _Settings(dict[str, Any]):
    """A run's `config`, from which a script may read its batch size back."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def update(self, values: Any = (), /, **_: Any) -> None:
        super().update(values if isinstance(values, Mapping) else getattr(values, "__dict__", {}))


class Inert:
    """Stands for any function, class or result of a library that is held back."""

    def __init__(self, name: str = "held-back", config: _Settings | None = None) -> None:
        self._name = name
        self.config = _Settings() if config is None else config

    def __getattr__(self, name: str) -> "Inert":
        if name.startswith("__") or name in ("_name", "config"):
            raise AttributeError(name)
        return Inert(name, self.config)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self._name.startswith("on_"):  # a trainer acts on what a callback returns
            return None
        if arguments and (self._name.startswith("connect") or isfunction(arguments[0])):
            return arguments[0]  # ClearML hands settings back, and a decorator its function
        self.config.update(options.get("config"))
        return Inert(config=self.config)

    def __getitem__(self, key: object) -> "Inert":
        return Inert(config=self.config)

    def __enter__(self) -> Self:
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __mro_entries__(self, bases: object) -> tuple[type, ...]:
        return ()

    def __str__(self) -> str:
        return self._name

    def __index__(self) -> int:
        return sys.maxsize  # integrations ask for limits, such as the longest value

    def _ignore(self, *_: object) -> bool:
        return False

    def _itself(self, *_: object) -> Self:
        return self

    __fspath__ = __str__
    __exit__ = __setitem__ = __instancecheck__ = __lt__ = __le__ = __gt__ = __ge__ = _ignore
    __or__ = __ror__ = __add__ = __radd__ = __sub__ = _itself


class _StandInModule(Inert, ModuleType):
    def __init__(self, name: str, config: _Settings) -> None:
        ModuleType.__init__(self, name)
        Inert.__init__(self, name.rpartition(".")[2], config)


class _StandInImporter(MetaPathFinder, Loader):
    def __init__(self, held_back: set[str]) -> None:
        self._held_back = held_back
        self._config = _Settings()

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if package not in _REPLACED:
            return None
        if name == package:
            real = find_behind(self, name, path)
            if not real or "-packages/" not in str(real.origin):  # the user's own `aim.py` is no tracker
                return None
        elif not isinstance(sys.modules.get(package), _StandInModule):
            return None
        return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StandInModule(spec.name, self._config)

    def exec_module(self, module: ModuleType) -> None:
        package = module.__name__.partition(".")[0]
        self._held_back.add(package)
        for distribution in (package, f"{package}-skinny"):
            with suppress(metadata.PackageNotFoundError):
                vars(module)["__version__"] = metadata.version(distribution)
