"""Where a process stands among those that torchrun, mpirun or srun started, and how they find one another."""

import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from torch._C._distributed_c10d import TCPStore
from torch.distributed.rendezvous import rendezvous

from simdist.errors import refusal
from simdist.files.writing import write_whole
from simdist.formatting import shown

MEETING_TIME = timedelta(minutes=2)  # a shared file system can be slow to load PyTorch
_BY_HAND = "set MASTER_ADDR to the first node, and MASTER_PORT to a free port there"


class Placement(NamedTuple):
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    ranks_per_node: int = 1


# The variables that give a `Placement`, and then those that tell one launch from another. A launcher may be
# started by one that is listed after it. Slurm's are the step's: a batch script, which is a single process,
# has the job's too.
_VARIABLES = {
    "torchrun": "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE",
    "Open MPI": "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK "
    "OMPI_COMM_WORLD_LOCAL_SIZE PMIX_NAMESPACE",
    "MPICH": "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS",
    "srun": "SLURM_PROCID SLURM_STEP_NUM_TASKS SLURM_LOCALID SLURM_STEP_TASKS_PER_NODE "
    "SLURM_JOB_ID SLURM_STEP_ID",
}


def placement() -> Placement:
    """This process's. Without a launcher, it is the only rank."""
    names = _variables()[: len(Placement())]
    place = Placement(*map(_number, names, Placement()))
    if place.rank >= place.ranks or not place.ranks_per_node:
        raise refusal(", ".join(names), f"no rank can have {', '.join(map(str, place))}")
    return place


def as_torchrun(place: Placement, address: str, port: int) -> dict[str, str]:
    """The environment for a child that is to stand at `place`, and to meet the others at rank 0's port."""
    own = dict(zip(_VARIABLES["torchrun"].split(), map(str, place), strict=True))
    meeting = {"MASTER_ADDR": address, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "False"}
    return os.environ | own | meeting


def meet() -> TCPStore:
    """A store that all ranks share. Raises `ScenarioError` if they do not find one another.

    It is at MASTER_ADDR and MASTER_PORT, or else rank 0 leaves its address in the current folder for a while.
    """
    rank, ranks, *_ = placement()
    try:
        if {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            store, *_ = next(rendezvous("env://", rank, ranks, timeout=MEETING_TIME))
            assert isinstance(store, TCPStore)
            return store
        if rank:
            store = TCPStore(*_announced(), timeout=MEETING_TIME)
            store.set(f"met {rank}", "")
            return store
        store = TCPStore("localhost", 0, is_master=True, timeout=MEETING_TIME)
        with _announcing(store.port):
            store.wait([f"met {other}" for other in range(1, ranks)])
        return store
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise refusal("", f"the {ranks} ranks did not meet ({cause}); {_BY_HAND}") from None


def _variables() -> list[str]:
    for launcher, listed in _VARIABLES.items():
        names = listed.split()
        # Some of Slurm's plugins set MPICH's first two, and a user may set only torchrun's first two.
        if all(name in os.environ for name in names[: 2 if launcher == "torchrun" else 3]):
            return names
    return []


def _number(name: str, default: int) -> int:
    """Slurm writes the tasks of four equal nodes as `8(x4)`."""
    if not (digits := re.match(r"\d+", os.environ.get(name, str(default)))):
        raise refusal(name, f"expected a number, not {shown(os.environ[name])}")
    return int(digits[0])


def _note() -> Path:
    launch = "-".join(os.environ.get(name, "") for name in _variables()[len(Placement()) :])
    return Path(".simdist-rank-0-" + re.sub(r"[^\w-]", "", launch))


@contextmanager
def _announcing(port: int) -> Iterator[None]:
    write_whole(f"{socket.gethostname()} {port}", _note())
    try:
        yield
    finally:
        _note().unlink(missing_ok=True)


def _announced() -> tuple[str, int]:
    deadline_s = time.monotonic() + MEETING_TIME.total_seconds()
    while _note() not in Path().iterdir():  # NFS remembers a missing file for longer than a listing
        if time.monotonic() > deadline_s:
            raise RuntimeError("rank 0 does not seem to share this folder")
        time.sleep(0.1)
    host, port = _note().read_text(encoding="utf-8").split()
    return "localhost" if host == socket.gethostname() else host, int(port)
