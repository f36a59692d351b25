"""Sends libraries that open files in native code to the overlay, and saves tensors that have no data."""

import json
import math
import os
import pickle
import struct
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial, wraps
from inspect import getattr_static
from operator import attrgetter
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Literal, NamedTuple
from urllib.parse import quote, unquote

from simdist_calibration.capture.importing import rebind, when_imported
from simdist_calibration.capture.protection.overlay import Overlay


class _PathArgument(NamedTuple):
    module: str
    function: str
    position: int
    keyword: str
    use: Literal["read", "write", "update", "mode"]  # "mode": the next argument tells, as in `open`


_PATH_ARGUMENTS = [
    _PathArgument("safetensors", "safe_open", 0, "filename", "read"),
    _PathArgument("safetensors", "serialize_file", 1, "filename", "write"),
    _PathArgument("tokenizers", "Tokenizer.from_file", 0, "path", "read"),
    _PathArgument("tokenizers", "Tokenizer.save", 1, "path", "write"),
    _PathArgument("tokenizers", "models.Model.save", 1, "folder", "write"),
    _PathArgument("sentencepiece", "SentencePieceProcessor.LoadFromFile", 1, "arg", "read"),
    _PathArgument("sqlite3", "connect", 0, "database", "update"),
    _PathArgument("pyarrow", "memory_map", 0, "path", "mode"),
    _PathArgument("pyarrow.parquet", "read_table", 0, "source", "read"),
    _PathArgument("pyarrow.parquet", "ParquetWriter.__init__", 1, "where", "write"),
    _PathArgument("h5py", "File.__init__", 1, "name", "mode"),
]


def redirect(overlay: Overlay) -> None:
    """Patches each library when it is imported."""
    for argument in _PATH_ARGUMENTS:
        when_imported(argument.module, partial(_redirect_argument, overlay, argument))
    when_imported("torch", _patch_torch_save)
    when_imported("safetensors.torch", _patch_safetensors)
    when_imported("torch.distributed.checkpoint", _patch_distributed_checkpoint)


def _redirect_argument(overlay: Overlay, argument: _PathArgument, module: ModuleType) -> None:
    original = attrgetter(argument.function)(module)

    def locate(name: Any, mode: str) -> Any:
        if not isinstance(name, str | os.PathLike) or name in ("", ":memory:"):
            return name
        if str(name).startswith("file:"):  # SQLite's
            file, mark, query = str(name).removeprefix("file:").partition("?")
            return f"file:{quote(locate(unquote(file), mode))}{mark}{query}"
        if "://" in str(name):
            raise PermissionError(f"a capture holds back connections, so it cannot open {name}")
        path = overlay.resolve(name)
        if argument.use == "read" or (argument.use == "mode" and mode in ("r", "rb")):
            return overlay.to_read(path)
        return overlay.to_write(path, keep=argument.use != "write" and mode != "w")

    @wraps(original, updated=())
    def redirected(*positional: Any, **keywords: Any) -> Any:
        values, at = list(positional), argument.position
        mode = values[at + 1] if argument.use == "mode" and values[at + 1 :] else keywords.get("mode", "r")
        if values[at:]:
            values[at] = locate(values[at], mode)
        elif argument.keyword in keywords:
            keywords[argument.keyword] = locate(keywords[argument.keyword], mode)
        return original(*values, **keywords)

    class_name, _, name = argument.function.rpartition(".")
    if class_name:
        owner = attrgetter(class_name)(module)
        is_static = isinstance(getattr_static(owner, name), staticmethod)
        setattr(owner, name, staticmethod(redirected) if is_static else redirected)
    else:
        rebind([(original, redirected)])


def _has_no_data(value: object) -> bool:
    """Whether this is a fake tensor, or one that wraps others as a `DTensor` does."""
    import torch

    plain = torch.Tensor.__torch_dispatch__
    return isinstance(value, torch.Tensor) and type(value).__torch_dispatch__ is not plain


def _patch_torch_save(torch: ModuleType) -> None:
    """A tensor without data is saved as one on the meta device, so the file is small and still loads."""
    original = torch.save

    class MetaPickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if not _has_no_data(value):
                return NotImplemented
            description = (value.dtype, tuple(value.shape), value.stride(), value.requires_grad)
            return torch._utils._rebuild_meta_tensor_no_storage, description

    pickling = SimpleNamespace(__name__="pickle", Pickler=MetaPickler, dump=pickle.dump)

    @wraps(original)
    def save(obj: object, f: Any, pickle_module: Any = pickle, *arguments: Any, **options: Any) -> None:
        if isinstance(f, str | os.PathLike):
            with Path(f).open("wb") as file:
                save(obj, file, pickle_module, *arguments, **options)
        else:
            original(obj, f, pickling if pickle_module is pickle else pickle_module, *arguments, **options)

    rebind([(original, save)])


def _patch_safetensors(safetensors: ModuleType) -> None:
    """Tensors without data get a true header, and a hole in the file that takes no room."""
    original = safetensors.save_file
    type_names = {dtype: name for name, dtype in safetensors._TYPES.items()}

    def save_file(tensors: dict[str, Any], filename: Any, metadata: Any = None, **options: Any) -> None:
        if not any(map(_has_no_data, tensors.values())):
            original(tensors, filename, metadata, **options)
            return
        header, end = {"__metadata__": metadata or {}}, 0
        for name, tensor in tensors.items():
            start, end = end, end + math.prod(tensor.shape) * tensor.dtype.itemsize
            kind = type_names[tensor.dtype]
            header[name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with Path(filename).open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(file.tell() + end)

    def save_model(model: Any, filename: Any, metadata: Any = None, force_contiguous: bool = True) -> None:
        save_file(model.state_dict(), filename, metadata)

    rebind([(original, save_file), (safetensors.save_model, save_model)])


def _patch_distributed_checkpoint(checkpoint: ModuleType) -> None:
    """Saves nothing but the folder: its planning would need answers from ranks that do not exist."""

    def save(state_dict: Any, *positional: Any, **options: Any) -> Any:
        writer = options.get("storage_writer") or next(iter(positional), None)
        if folder := options.get("checkpoint_id") or getattr(writer, "path", None):
            Path(folder).mkdir(parents=True, exist_ok=True)
        return checkpoint.Metadata({})

    def async_save(*positional: Any, **options: Any) -> Future[Any]:
        done: Future[Any] = Future()
        done.set_result(save(*positional, **options))
        return done

    replacements: dict[str, Callable[..., Any]] = {
        "save": save,
        "save_state_dict": save,
        "async_save": async_save,
    }
    rebind((getattr(checkpoint, name), new) for name, new in replacements.items() if name in vars(checkpoint))
