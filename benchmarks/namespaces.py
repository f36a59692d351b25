"""A cluster of network namespaces with throttled links, which cannot outlive the process that made it.

Nothing here has a name on the machine. The namespaces, the processes and the temporary files all belong to
one PID namespace, which the kernel empties when its first process ends, however that comes about.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

NIC = "eth0"
BURST_S = 0.001  # of line rate that a link may send at once; any less and timer slack lowers its rate
QUEUE = "20ms"
LONGEST_RUN_S = 900
_COMMANDS = "ip", "tc", "unshare", "nsenter", "setpriv", "mount"


def isolate() -> None:
    """Runs this program again in namespaces of its own, and exits with its status. There, it returns."""
    if os.environ.get("SIMDIST_ISOLATED") and os.getpid() == 1:
        _run("mount -t tmpfs scratch /dev/shm")
        return
    if sys.platform != "linux" or not all(map(shutil.which, _COMMANDS)):
        sys.exit(f"Making network namespaces needs Linux, and the commands {', '.join(_COMMANDS)}.")
    unshare = ["setpriv", "--pdeathsig", "KILL", "unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    command = [*unshare, *["--map-root-user"] * bool(os.geteuid()), *sys.orig_argv]
    variables = os.environ | {"SIMDIST_ISOLATED": "1", "TMPDIR": "/dev/shm"}
    try:  # in a session of its own, so that Ctrl-C reaches only this process
        sys.exit(subprocess.run(command, env=variables, start_new_session=True, check=False).returncode)
    except KeyboardInterrupt:
        sys.exit(130)


@contextmanager
def network(nodes: int, megabits_per_s: int) -> Iterator[list[int]]:
    """Nodes on a bridge, each known by the id of a process that holds its namespace."""
    with ExitStack() as cleanup:
        switch, *holders = (cleanup.enter_context(_namespace()) for _ in range(nodes + 1))
        _run("ip link add name hub up type bridge", switch)
        for rank, node in enumerate(holders):
            _run(f"ip link add port{rank} type veth peer name {NIC} netns {node}", switch)
            _run(f"ip link set port{rank} master hub up", switch)
            _run(f"ip address add {_address(rank)}/24 dev {NIC} noprefixroute", node)
            _run(f"ip link set {NIC} up", node)
            _run("ip link set lo up", node)
            _run(f"ip route add {_address(-1)}/24 dev {NIC} congctl cubic", node)  # Linux's default
            _throttle(node, NIC, megabits_per_s)
            _throttle(switch, f"port{rank}", megabits_per_s)
        yield holders


def on_every_node(nodes: Sequence[int], command: Sequence[object]) -> str:
    """Runs a rank on each, with the variables that torchrun would set. Gives what they print."""
    shared = {"WORLD_SIZE": len(nodes), "LOCAL_WORLD_SIZE": 1, "LOCAL_RANK": 0, "GLOO_SOCKET_IFNAME": NIC}
    shared |= {"MASTER_ADDR": _address(0), "MASTER_PORT": 29500}
    shared |= {"TORCH_CPP_LOG_LEVEL": "ERROR"}  # the nodes have no names, and PyTorch would keep saying so
    with ExitStack() as cleanup:
        printed, ranks = cleanup.enter_context(tempfile.TemporaryFile("w+")), []
        for rank, node in enumerate(nodes):
            variables = {name: str(value) for name, value in (shared | {"RANK": rank}).items()}
            words = *inside(node), *map(str, command)
            # Linux divides the cores among sessions, so each rank gets its own, as under torchrun.
            ranks.append(
                subprocess.Popen(words, env=os.environ | variables, stdout=printed, start_new_session=True)
            )
            cleanup.callback(ranks[-1].wait)
            cleanup.callback(ranks[-1].kill)
        _wait_for(ranks)
        printed.seek(0)
        return printed.read()


def inside(namespace: int) -> list[str]:
    """The words to put before a command, for it to run on that node."""
    return ["nsenter", f"--net=/proc/{namespace}/ns/net"]


@contextmanager
def _namespace() -> Iterator[int]:
    """It lasts until `cat` loses its input. Its devices go with it."""
    holding = "unshare", "--net", "sh", "-c", "echo made; exec cat"
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not (holder.stdout and holder.stdout.readline()):
            sys.exit("A network namespace could not be made.")
        yield holder.pid


def _throttle(namespace: int, device: str, megabits_per_s: int) -> None:
    burst_bytes = round(megabits_per_s * 1e6 / 8 * BURST_S)
    limits = f"rate {megabits_per_s}mbit burst {burst_bytes} latency {QUEUE}"
    _run(f"tc qdisc add dev {device} root tbf {limits}", namespace)


def _address(rank: int) -> str:
    return f"10.0.0.{rank + 1}"


def _run(command: str, namespace: int | None = None) -> None:
    subprocess.run([*(inside(namespace) if namespace else ()), *command.split()], check=True)


def _wait_for(ranks: Sequence[subprocess.Popen[bytes]]) -> None:
    """Gives up as soon as one fails, since the others would wait for it."""
    deadline = time.monotonic() + LONGEST_RUN_S
    while set(statuses := [rank.poll() for rank in ranks]) != {0}:
        if any(statuses) or time.monotonic() > deadline:
            sys.exit(f"The ranks failed or ran out of time; their exit statuses are {statuses}.")
        time.sleep(0.2)
