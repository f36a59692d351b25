"""Which collective a run of nccl-tests timed, over how many ranks, on how many nodes.

Few logs say it all. Each function raises `ValueError` with the cause, and adds to `doubts` what it assumed.
"""

import math
import re
from collections import Counter
from typing import cast, get_args

from simdist.readers.links.nccl_rows import BUS_STEP_BYTES_PER_S, Rank, Row, Run
from simdist.scenario.schema import MOST_IN_A_NODE, USUAL_GPUS_PER_NODE, Collective
from simdist.scenario.words import counted

_OPS = (*get_args(Collective), "reduce", "scatter", "gather", "hypercube")
_SPELLINGS = {op.replace("_", ""): op for op in _OPS} | {"alltoallv": "alltoallv", "bcast": "broadcast"}


def find_op(run: Run, file_name: str, doubts: list[str]) -> Collective:
    choices = _ops_that_fit(run)
    named = [_SPELLINGS.get(program.replace("_", "").lower()) for program in reversed(run.programs)]
    letters = re.sub("[^a-z]", "", file_name.lower())
    in_name = [op for spelling, op in _SPELLINGS.items() if spelling in letters]
    op = next((op for op in named + in_name if op in choices), None)
    if op is None:
        op, *others = choices
        if rival := next((other for other in others if other in get_args(Collective)), None):
            doubts.append(
                f"The log does not name its collective, and {op} and {rival} print alike. It is read as "
                f"{op}; if it is not, put {rival} in the file's name."
            )
    if op not in get_args(Collective):
        raise ValueError(f"it times {op}, which simdist does not price; run all_reduce_perf")
    if "bytes" in run.header and op not in ("all_reduce", "broadcast"):
        raise ValueError(
            f"so old a layout counts the sizes of {op} in more than one way; run all_reduce_perf"
        )
    return cast(Collective, op)


def _ops_that_fit(run: Run) -> list[str]:
    """The likeliest first."""
    row = _clearest(run)
    # Exchanges between pairs cannot run in place, so they verify only their first half.
    is_pairwise = not row.checked[1] if len(row.checked) == 2 and row.checked[0] else None
    if row.has_root:
        return ["gather", "scatter"] if row.parts > 1 else ["reduce" if row.reduces else "broadcast"]
    if row.parts > 1 and row.reduces:
        return ["reduce_scatter"]
    if row.parts > 1:
        has_blank_column = row.reduces is None and "redop" in run.header
        if is_pairwise or (has_blank_column and is_pairwise is None):
            return ["all_to_all", "alltoallv"]
        # Since it has printed a `none` column, an all-gather's bus rate has been one part short of its algbw.
        shows_a_part = row.bus_bytes_per_s / row.parts > 2 * BUS_STEP_BYTES_PER_S
        if row.reduces is False and shows_a_part and row.algorithm_bytes_per_s == row.bus_bytes_per_s:
            return ["hypercube"]
        return ["all_gather", "hypercube"] + ["all_to_all", "alltoallv"] * (is_pairwise is None)
    if not row.reduces:
        return ["all_gather"] if "bytes" in run.header else ["send_recv"]
    low, high = _bus_factor_bounds(row)
    if not low <= 1 <= high:
        return ["reduce_scatter"] if low > 2 else ["all_reduce"]
    if is_pairwise or (len(_first_group(run)) > 2 and high < 4 / 3):
        return ["send_recv"]
    return ["all_reduce"] + ["send_recv"] * (is_pairwise is None)


def count_ranks(run: Run, op: Collective, doubts: list[str]) -> int:
    """Rank lines go missing, so the table is asked first."""
    row, listed = _clearest(run), _first_group(run)
    is_split = len(listed) < len(run.ranks)
    seen = len(listed) if is_split else max(run.ranks, default=-1) + 1
    told = 0 if is_split else int(run.find(r"\bn[rR]anks (\d{1,7})\b") or 0)
    if row.parts > 1:
        fewest = most = row.parts
    elif op == "all_reduce":
        fewest, most = _all_reduce_ranks(row)
    elif max(seen, told):
        fewest = most = max(seen, told)
    else:
        raise ValueError(f"nothing in it says over how many ranks {op} ran; keep the log's `# Rank` lines")
    if max(fewest, seen) > most:
        raise ValueError("its bus bandwidths do not fit its number of ranks; is it several logs in one?")
    if most < 2:
        raise ValueError("it ran on one GPU, so it timed no link; run it with -g 8, or under mpirun")
    if known := next((count for count in (seen, told) if max(fewest, seen) <= count <= most), None):
        return known
    fewest = max(fewest, seen)
    if most > 2 * fewest:
        raise ValueError("its rates are too coarse to show the number of ranks; keep the `# Rank` lines")
    ranks = max(range(fewest, most + 1), key=lambda count: count & -count)
    if fewest < most:
        doubts.append(
            f"The rates fit {fewest} to {most} ranks; {ranks} is assumed. `# Rank` lines settle it."
        )
    return ranks


def ranks_per_node(run: Run, ranks: int, given: int | None, doubts: list[str]) -> int | None:
    """None if the nodes hold unequal numbers. `given` settles only what the log leaves open."""
    listed = _first_group(run)
    if len(listed) == ranks:
        # Containers on different nodes may all have one name, but their devices then repeat.
        hosts, slots = Counter(r.host for r in listed), Counter((r.host, r.slot) for r in listed)
        if max(slots.values()) == 1:
            return hosts[listed[0].host] if len(set(hosts.values())) == 1 else None
        listed = []
    elif (nodes := int(run.find(r"\bnNodes (\d{1,7})\b") or 0)) and not ranks % nodes:
        return ranks // nodes
    per_process = math.prod(int(run.find(rf"\b{key} ([1-9]\d?)\b") or 1) for key in ("nThread", "nGpus"))
    sizes = range(per_process, min(ranks, MOST_IN_A_NODE) + 1, per_process)
    fitting = [size for size in sizes if not ranks % size and _fills_in_order(listed, size)]
    if len(fitting) < 2:
        return fitting[0] if fitting else None
    if given and min(given, ranks) not in fitting:
        raise ValueError(f"its {ranks} ranks cannot have run on nodes of {given} (cluster.gpus_per_node)")
    if given:
        return min(given, ranks)
    size = min(fitting, key=lambda size: (size > USUAL_GPUS_PER_NODE, abs(size - USUAL_GPUS_PER_NODE)))
    doubts.append(
        f"The log does not show how its {ranks} ranks fall on nodes, so it is taken as "
        f"{counted(ranks // size, 'node')} of {size}. If not, import it with "
        "--set cluster.gpus_per_node=N --force."
    )
    return size


def _fills_in_order(listed: list[Rank], size: int) -> bool:
    homes = {(rank.host, rank.number // size) for rank in listed}
    return len(homes) == len({host for host, _ in homes}) == len({node for _, node in homes})


def _first_group(run: Run) -> list[Rank]:
    """The table is of the communicator that holds rank 0."""
    group = run.ranks[min(run.ranks)].group if run.ranks else 0
    return [rank for rank in run.ranks.values() if rank.group == group]


def _clearest(run: Run) -> Row:
    return max(run.rows, key=lambda row: (row.bus_bytes_per_s, row.size_bytes))


def _bus_factor_bounds(row: Row) -> tuple[float, float]:
    """What the printed digits allow."""
    per_rate = row.seconds / row.size_bytes
    slack = (BUS_STEP_BYTES_PER_S + row.bus_bytes_per_s * row.rounding) * per_rate * 0.51
    return row.bus_bytes_per_s * per_rate - slack, row.bus_bytes_per_s * per_rate + slack


def _all_reduce_ranks(row: Row) -> tuple[int, int]:
    """The fewest and the most n for which the factor is 2(n-1)/n."""
    low, high = (2 / max(2 - factor, 1e-9) for factor in _bus_factor_bounds(row))
    return math.ceil(low), math.floor(high)
