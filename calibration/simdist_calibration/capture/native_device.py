"""Tells PyTorch's C++ side that a CUDA device exists, in any build and without a compiler.

Autograd and the dispatcher ask two objects: a device guard, and the CUDA hooks. Each is given a table of
virtual methods that says yes. That assumes the Itanium C++ ABI, so Linux or macOS. The methods' order is read
from the headers that the wheel ships.
"""

import ctypes
import re
from pathlib import Path

import torch

_Pointer = ctypes.c_void_p
_CUDA = 1  # as c10::DeviceType numbers it
_REGISTER_GUARD = "_ZN3c104impl19registerDeviceGuardENS_10DeviceTypeEPKNS0_24DeviceGuardImplInterfaceE"
_CUDA_HOOKS = "_ZN2at6detail12getCUDAHooksEv"
_BEFORE_METHODS = 2  # a table begins with an offset and the type's description
_ANSWERS = {
    **dict.fromkeys(
        ["isBuilt", "isAvailable", "hasPrimaryContext", "hasCUDA", "deviceCount", "getNumGPUs"], 1
    ),
    **dict.fromkeys(["init", "getCurrentDevice", "current_device", "compiledWithCuDNN", "hasCuDNN"], 0),
}

_kept: list[object] = []  # C++ holds pointers to these until the process ends


def pretend_cuda_exists() -> None:
    """It cannot be undone, and on a torch that differs enough it crashes the process."""
    _install_guard()
    _install_hooks()


def _install_guard() -> None:
    """PyTorch swaps in a fake guard of its own where the real one counts no device."""
    methods = _virtual_methods("c10/core/impl/DeviceGuardImplInterface.h", "DeviceGuardImplInterface")
    table = (_Pointer * len(methods))()
    table[methods.index("deviceCount")] = _returning(0)
    guard = _Pointer(ctypes.addressof(table))
    _kept.extend([table, guard])
    _library("c10")[_REGISTER_GUARD](ctypes.c_int8(_CUDA), ctypes.byref(guard))
    torch._C._ensureCUDADeviceGuardSet()


def _install_hooks() -> None:
    methods = _virtual_methods("ATen/detail/AcceleratorHooksInterface.h", "AcceleratorHooksInterface")
    methods += _virtual_methods("ATen/detail/CUDAHooksInterface.h", "CUDAHooksInterface")
    hooks = _library("torch_cpu")[_CUDA_HOOKS]
    hooks.restype = _Pointer
    pointer, offset = _Pointer.from_address(hooks()), _BEFORE_METHODS * ctypes.sizeof(_Pointer)
    assert pointer.value
    table_type = _Pointer * (_BEFORE_METHODS + len(methods))
    table = table_type(*table_type.from_address(pointer.value - offset))
    for index, method in enumerate(methods):
        if method in _ANSWERS:
            table[_BEFORE_METHODS + index] = _returning(_ANSWERS[method])
    _kept.append(table)
    pointer.value = ctypes.addressof(table) + offset


def _virtual_methods(header: str, name: str) -> list[str]:
    """Those that a class adds, in the order of its table. A destructor takes two places."""
    text = re.sub(r"//.*|/\*[\s\S]*?\*/", "", (Path(torch.__path__[0]) / "include" / header).read_text())
    body = re.search(rf"^struct \w+ {name}\b[\s\S]*?^}};", text, re.MULTILINE)
    assert body, f"{header} does not declare {name}"
    declared = re.findall(r"\bvirtual\b[^(]*?(~?\w+)\(([^{;]*)", body[0])
    return [
        method
        for method, rest in declared
        if "override" not in rest
        for _ in range(1 + method.startswith("~"))
    ]


def _returning(answer: int) -> int | None:
    method = ctypes.CFUNCTYPE(ctypes.c_int, _Pointer)(lambda _: answer)
    _kept.append(method)
    return ctypes.cast(method, _Pointer).value


def _library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(next((Path(torch.__path__[0]) / "lib").glob(f"lib{name}.[sd][oy]*"))))
