"""Times one TCP stream of Gloo, MPI and gRPC between two network namespaces, as the link gets faster.

    .venv/bin/python benchmarks/one_stream.py

A library that copies while it sends takes the longer of the wire's time and the host's. One that does so
by turns takes their sum. Needs what namespace_cluster.py needs, and grpcio, mpi4py and MPICH's mpiexec.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from namespaces import NIC, inside, isolate, network, on_every_node

SIZE_BYTES = 2**24
MEGABITS_PER_S = 1000, 2500, 5000, 10_000, 100_000
REPEATS = 15

Works = dict[str, tuple[Callable[[], object], int]]  # with how many times each sends `SIZE_BYTES` in a row


def gloo() -> None:
    import torch
    from torch import distributed

    distributed.init_process_group("gloo")
    rank, values = distributed.get_rank(), torch.zeros(SIZE_BYTES // 4)
    moves = (distributed.send, distributed.recv)[:: -1 if rank else 1]
    works: Works = {
        "there and back": (lambda: [move(values, 1 - rank) for move in moves], 2),
        "all-reduce": (lambda: distributed.all_reduce(values), 1),
    }
    _report("Gloo", rank, works)
    distributed.destroy_process_group()


def mpi() -> None:
    from mpi4py import MPI

    world, values = MPI.COMM_WORLD, np.zeros(SIZE_BYTES // 4, np.float32)
    moves = (world.Send, world.Recv)[:: -1 if world.rank else 1]
    works: Works = {
        "there and back": (lambda: [move(values, 1 - world.rank) for move in moves], 2),
        "all-reduce": (lambda: world.Allreduce(MPI.IN_PLACE, values), 1),
    }
    _report("MPI", world.rank, works)


def rpc() -> None:
    import grpc

    address, rank = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}", int(os.environ["RANK"])
    options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    values = np.zeros(SIZE_BYTES // 4, np.float32)
    if rank:
        with grpc.insecure_channel(address, options) as channel:
            exchange = channel.unary_unary("/server/exchange", np.ndarray.tobytes, np.frombuffer)
            _report("gRPC", 0, {"there and back": (lambda: exchange(values, wait_for_ready=True), 2)})
            channel.unary_unary("/server/stop")(b"")
        return
    server = grpc.server(ThreadPoolExecutor(1), options=options)
    handler = grpc.unary_unary_rpc_method_handler
    methods = {
        "exchange": handler(lambda *_: values, np.frombuffer, np.ndarray.tobytes),
        "stop": handler(lambda *_: server.stop(grace=5) and b""),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("server", methods)])
    server.add_insecure_port(address)
    server.start()
    server.wait_for_termination()


def _report(library: str, rank: int, works: Works) -> None:
    for name, (work, sends) in works.items():
        times_s = []
        for _ in range(REPEATS):
            start_s = time.perf_counter()
            work()
            times_s.append((time.perf_counter() - start_s) / sends)
        if rank == 0:
            print(f"{library}, {name}\t{statistics.median(times_s) * 1e3:.1f}")


def _times_ms(megabits_per_s: int) -> dict[str, str]:
    this = sys.executable, __file__
    with network(2, megabits_per_s) as (first, second):
        printed = "".join(on_every_node([first, second], [*this, name]) for name in ("gloo", "rpc"))
        over_tcp = "env", "MPIR_CVAR_NOLOCAL=1", "UCX_TLS=tcp,self", f"UCX_NET_DEVICES={NIC}"
        ranks = "-n", 1, *this, "mpi", ":", "-n", 1, *inside(second), *this, "mpi"
        printed += on_every_node([first], [*over_tcp, "mpiexec", "-hosts", "127.0.0.1", *ranks])
    return dict(line.split("\t") for line in printed.splitlines() if "\t" in line)


def main() -> None:
    isolate()
    os.environ["OMP_NUM_THREADS"] = "1"
    columns = [_times_ms(rate) for rate in MEGABITS_PER_S]
    print(f"| ms for {SIZE_BYTES // 2**20} MiB |", *(f"{rate / 1000:g} Gb/s |" for rate in MEGABITS_PER_S))
    print("| --- |", *("---: |" for _ in columns))
    print("| the link's rating |", *(f"{SIZE_BYTES * 8e-3 / rate:.1f} |" for rate in MEGABITS_PER_S))
    for row in columns[0]:
        print(f"| {row} |", *(f"{column[row]} |" for column in columns))


if __name__ == "__main__":
    {"gloo": gloo, "mpi": mpi, "rpc": rpc}[sys.argv[1]]() if sys.argv[1:] else main()
