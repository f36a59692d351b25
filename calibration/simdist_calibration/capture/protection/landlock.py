"""The last line against native code: Linux's Landlock, where the kernel has it."""

import ctypes
import os
import struct
import sys

# From linux/landlock.h and linux/prctl.h.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
_WRITE, _REMOVE_MAKE_AND_MOVE, _TRUNCATE = 1 << 1, 0b11_1111_1111 << 4, 1 << 14


def allow_writes_only_in(folders: list[str]) -> None:
    """Has the kernel refuse other writes by this thread, and by the threads and processes that it starts.

    Does nothing on macOS or before Linux 5.19, whose Landlock would forbid every move between folders.
    """
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    version = libc.syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)
    if version < 2:
        return
    rights = _WRITE | _REMOVE_MAKE_AND_MOVE | (_TRUNCATE if version >= 3 else 0)
    rules = libc.syscall(_CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    for folder in folders:
        descriptor = os.open(folder, os.O_PATH)
        libc.syscall(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    libc.syscall(_RESTRICT_SELF, rules, 0)
    os.close(rules)
