"""Other libraries: models are built without their weights, and nothing is compiled."""

import functools
import json
import struct
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any, Self, cast

import torch
from torch.utils._pytree import tree_map_only

from simdist_calibration.capture.ending import refuse
from simdist_calibration.capture.importing import when_imported
from simdist_calibration.capture.tracer import Tracer
from simdist_calibration.capture.uncaptured import QUANTIZED

_UNCOMPILED = (
    "torch.compile is not captured, so this is the step without it, which is slower and larger. For a "
    "compiled one, describe the job in a scenario, with software.compiled."
)
_LEAST_MAPPED_BYTES = 2**28
_HUB_OPTIONS = (
    "cache_dir",
    "revision",
    "token",
    "subfolder",
    "local_files_only",
    "force_download",
    "proxies",
)


def adapt_libraries(tracer: Tracer) -> None:
    """Each is patched as the script imports it."""
    when_imported("transformers.utils.import_utils", _hide_fakeness)
    when_imported("transformers.modeling_utils", _build_from_config)
    when_imported("diffusers.models.modeling_utils", _build_diffuser_from_config)
    when_imported(
        "timm.models._builder", lambda module: vars(module).update(load_pretrained=lambda *_, **__: None)
    )
    when_imported("safetensors", lambda module: vars(module).update(safe_open=_Header))
    _skip_downloaded_weights()
    _run_uncompiled(tracer)


def _hide_fakeness(module: ModuleType) -> None:
    """Seeing a fake tensor, transformers would build a whole mask, and take another attention kernel."""
    vars(module).update(is_fake_tensor=lambda _: False)


def _build_from_config(module: ModuleType) -> None:
    import transformers

    def from_pretrained(
        cls: Any, /, pretrained_model_name_or_path: Any, *_: object, config: Any = None, **options: Any
    ) -> Any:
        name = pretrained_model_name_or_path
        if not isinstance(config, transformers.PretrainedConfig):
            known = {key: one for key, one in options.items() if key not in ("dtype", "torch_dtype")}
            config, _ = cls.config_class.from_pretrained(config or name, return_unused_kwargs=True, **known)
        asked = (options.get(key) for key in ("quantization_config", "load_in_4bit", "load_in_8bit"))
        if any(asked) or getattr(config, "quantization_config", None):
            refuse(f"the model is quantized, and {QUANTIZED}")
        building = {
            key: options[key] for key in ("attn_implementation", "experts_implementation") if options.get(key)
        }
        if "flash" in str(building.get("attn_implementation")):  # PyTorch has the same kernel
            building["attn_implementation"] = "sdpa"
        is_version_5 = int(transformers.__version__.partition(".")[0]) >= 5
        dtype = (
            options.get("dtype") or options.get("torch_dtype") or ("auto" if is_version_5 else torch.float32)
        )
        if dtype == "auto":
            dtype = getattr(config, "dtype", None) or _stored_type(name) or torch.float32
        config.name_or_path = str(name)
        model = cls._from_config(
            config, dtype=getattr(torch, dtype) if isinstance(dtype, str) else dtype, **building
        )
        places = options.get("device_map")
        is_moved = places is not None and "cpu" not in map(
            str, places.values() if isinstance(places, dict) else [places]
        )
        return (model.cuda() if is_moved else model).eval()

    module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)


def _stored_type(folder: object) -> torch.dtype | None:
    """That of the first weight in a model's folder."""
    for path in sorted(Path(str(folder)).glob("*.safetensors")):
        types = (_type_named(entry["dtype"]) for entry in _read_header(path)[0].values())
        return next((one for one in types if one.is_floating_point), None)
    return None


def _build_diffuser_from_config(module: ModuleType) -> None:
    def from_pretrained(cls: Any, /, pretrained_model_name_or_path: Any, **options: Any) -> Any:
        located = {key: options[key] for key in _HUB_OPTIONS if key in options}
        model = cls.from_config(cls.load_config(pretrained_model_name_or_path, **located))
        return model.to(options.get("torch_dtype") or options.get("dtype") or torch.float32).eval()

    module.ModelMixin.from_pretrained = classmethod(from_pretrained)


class _NoWeights(dict[str, torch.Tensor]):
    """Stands for a checkpoint that was not downloaded."""


def _skip_downloaded_weights() -> None:
    load_state, load_file = torch.nn.Module.load_state_dict, torch.load

    def load_state_dict(module: torch.nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return load_state(
            module, module.state_dict() if isinstance(state_dict, _NoWeights) else state_dict, *args, **kwargs
        )

    def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        """A large checkpoint is mapped and not read, since nothing will look at its weights."""
        is_large = isinstance(f, str | Path) and Path(f).stat().st_size > _LEAST_MAPPED_BYTES
        loaded = load_file(f, "cpu", *args, **kwargs | {"mmap": is_large and zipfile.is_zipfile(f)})
        on_gpu = isinstance(map_location, str | torch.device) and "cuda" in str(map_location)
        return tree_map_only(torch.Tensor, torch.Tensor.cuda, loaded) if on_gpu else loaded

    torch.nn.Module.load_state_dict = load_state_dict  # type: ignore[method-assign, assignment]
    vars(torch).update(load=load)
    vars(torch.hub).update(load_state_dict_from_url=lambda *_, **__: _NoWeights())


def _run_uncompiled(tracer: Tracer) -> None:
    """What `torch.compile` was given runs as it is, and the tracer knows while it does."""

    def marked(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            tracer.recorder.warn(_UNCOMPILED)
            tracer.compiled_running += 1
            try:
                return function(*args, **kwargs)
            finally:
                tracer.compiled_running -= 1

        return run

    def compile_(model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(compile_, **options)
        if options.get("disable"):
            return model
        if not isinstance(model, torch.nn.Module):
            return marked(model)
        model.forward = marked(model.forward)
        vars(model)["_orig_mod"] = model  # as scripts unwrap it
        return model

    vars(torch).update(compile=compile_)


def _read_header(path: Path | str) -> tuple[dict[str, Any], Any]:
    with Path(path).open("rb") as file:
        entries = json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
    return entries, entries.pop("__metadata__", None)


def _type_named(name: str) -> torch.dtype:
    from safetensors.torch import _TYPES

    return cast("torch.dtype", _TYPES[name])


class _Header(AbstractContextManager["_Header"]):
    """A safetensors file whose tensors are fake, so that its header is enough."""

    def __init__(self, filename: Any, framework: str = "pt", device: Any = "cpu", **_: object) -> None:
        self._device = device
        self._entries, self._metadata = _read_header(filename)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def keys(self) -> list[str]:
        return list(self._entries)

    offset_keys = keys

    def metadata(self) -> Any:
        return self._metadata

    def get_tensor(self, key: str) -> torch.Tensor:
        entry = self._entries[key]
        return torch.empty(entry["shape"], dtype=_type_named(entry["dtype"]), device=self._device)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {key: self.get_tensor(key) for key in self._entries}

    get_slice = get_tensor
