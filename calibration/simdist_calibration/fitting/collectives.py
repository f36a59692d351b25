"""Fits `links.toml`, and the collective constants of `transports.toml`, to timed collectives."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import pandas as pd

from simdist.cost.collectives import Collectives
from simdist.cost.constants import Key, constants, read_table, trying
from simdist.cost.transports import make_transport
from simdist.errors import ScenarioError
from simdist.hardware.fabric import Fabric
from simdist.hardware.groups import Groups
from simdist.job.cluster import fill_cluster
from simdist.job.notes import Notes
from simdist.job.resolve import NAME_CHECKS
from simdist.job.wiring import cluster_spec, medium_of
from simdist.prediction.collectives import collective_time
from simdist.scenario.loading import load_cluster
from simdist.scenario.schema import Cluster, Collective, TransportName
from simdist_calibration.fitting.solver import (
    Vector,
    balanced,
    fit,
    folds_of,
    keys_fitted_to,
    priors_of,
    read_records,
    save,
)

TRAINING_BYTES = 4e6, 2.2e9  # the sizes that training sends
SMALL_WEIGHT = 0.3  # of a smaller message in the fit
ODD_ERROR = 0.15  # beyond this log error, a row pulls less the further off it is
KINSHIP_WEIGHT = 0.05  # of one source: how hard a link's constant is drawn to that of the link it is like


class MeasuredCollective(NamedTuple):
    source: str
    series: str
    op: Collective
    size_bytes: float
    seconds: float


class TimedCluster(NamedTuple):
    cluster: Cluster
    transport: TransportName
    timings: list[MeasuredCollective]

    @property
    def source(self) -> str:
        return self.timings[0].source


def refit(folder: Path) -> None:
    """Fits the constants to the timings in `folder`, and rewrites their tables.

    It prints the errors left, and then those of each source under a fit that has not seen it.
    """
    setups, unseen = read_setups(folder), []
    for fold in folds_of(sorted(setup.source for setup in setups)):
        with trying(_fitted([setup for setup in setups if setup.source not in fold])):
            unseen.append(errors([setup for setup in setups if setup.source in fold]))
    save(_fitted(setups))
    _report("As fitted", errors(setups))
    _report("Cross-validated by source", pd.concat(unseen))


def _fitted(setups: Sequence[TimedCluster]) -> dict[Key, float]:
    """A link that none of them has takes the constants of the link that it is like."""
    keys = keys_fitted_to("collectives", "links", "transports")
    benches, described = [Bench(setup) for setup in setups], _described(setups)
    measured_s = described["seconds"].to_numpy()

    def log_errors() -> Vector:
        predicted_s = np.concatenate([bench.seconds() for bench in benches])
        return np.append(_tempered(np.log(predicted_s / measured_s)), _distances_from_kin(keys))

    kinship = [KINSHIP_WEIGHT for _ in _distances_from_kin(keys)]
    sizes = [SMALL_WEIGHT if size == "small" else 1.0 for size in described["size"]]
    weights = np.append(balanced(sizes, list(described["source"])), kinship)
    with trying(priors := priors_of(keys)):
        return priors | fit(keys, log_errors, weights, afresh=True)


def read_setups(folder: Path) -> list[TimedCluster]:
    """The timings by cluster. Those of hardware that simdist cannot describe are left out, and counted."""
    by_cells: dict[tuple[str, tuple[tuple[str, str], ...]], list[MeasuredCollective]] = defaultdict(list)
    for row in read_records(folder / "collectives.csv"):
        source, series, op, size, seconds = map(row.pop, ("source", "series", "op", "bytes", "seconds"))
        timing = MeasuredCollective(source, series, cast(Collective, op), float(size), float(seconds))
        by_cells[source, tuple(row.items())].append(timing)
    setups = []
    for (_, cells), timings in by_cells.items():
        try:
            setups.append(_setup(dict(cells), timings))
        except ScenarioError as error:
            print(f"Left out {len(timings)} timings of {timings[0].source}: {error}")
    return setups


def errors(setups: Sequence[TimedCluster]) -> pd.DataFrame:
    """predicted / measured - 1 for every row, as `simdist.collective_time` predicts it."""
    predicted_s = [
        collective_time(cluster, row.op, row.size_bytes, transport)
        for cluster, transport, timings in setups
        for row in timings
    ]
    described = _described(setups)
    return described.assign(error=predicted_s / described["seconds"] - 1)


def summary(scored: pd.DataFrame, level: str) -> pd.DataFrame:
    """Each group's median error and median signed error, and its median error at training's sizes."""
    absolute = scored["error"].abs()
    sizes = scored.assign(absolute=absolute, training=absolute.where(scored["size"] == "training"))
    return sizes.groupby(level).agg(
        rows=("error", "size"),
        error=("absolute", "median"),
        bias=("error", "median"),
        training=("training", "median"),
    )


class Bench:
    """Times one set-up's rows again and again, and redoes them only when its constants changed.

    It takes the price that the lowering chose by, which is what the engine finds on free links.
    """

    def __init__(self, setup: TimedCluster) -> None:
        self._cluster, self._gpu = fill_cluster(setup.cluster, Notes())
        self._transport, self._rows = setup.transport, setup.timings
        self._remembered: dict[str, list[float]] = {}

    def seconds(self) -> list[float]:
        """The predicted time of each row, under the constants now in force."""
        spec = cluster_spec(self._cluster, self._gpu)
        transport = make_transport(self._transport, medium_of(self._cluster, self._gpu))
        if (key := repr((spec, transport))) not in self._remembered:
            lower, groups = Collectives(Fabric(spec), transport).lower, Groups(spec.gpus)
            self._remembered[key] = [lower(row.op, groups, row.size_bytes).seconds for row in self._rows]
        return self._remembered[key]


def _report(title: str, scored: pd.DataFrame) -> None:
    print(title)
    for level in ("source", "op", "link", "transport", "size"):
        print(summary(scored, level).to_string(float_format="{:.1%}".format, na_rep=""), end="\n\n")
    median, typical = scored["error"].abs().median(), summary(scored, "source")["error"].mean()
    print(f"median error {median:.1%}; mean of the sources' medians {typical:.1%}")


def _setup(cells: dict[str, str], timings: list[MeasuredCollective]) -> TimedCluster:
    transport = cast(TransportName, cells.pop("transport"))
    given = {column.removeprefix("cluster."): cell for column, cell in cells.items() if cell}
    return TimedCluster(load_cluster(given, NAME_CHECKS), transport, timings)


def _distances_from_kin(keys: Sequence[Key]) -> list[float]:
    """How far each link's constant is from the one that it overrides, as a share of its range."""
    content = read_table("links")

    def distance(row: str, name: str) -> float:
        low, high = content["constants"][name]["range"]
        kin = constants("links", content["values"][row].get("like", "default"))
        return math.log(constants("links", row)[name] / kin[name], high / low)

    own = [(row, name) for table, row, name in keys if table == "links" and row != "default"]
    return [distance(row, name) for row, name in own if name != "stack_s"]  # its kin has none


def _tempered(log_errors: Vector) -> Vector:
    """Some clusters ran a forced algorithm or a bad protocol. The constants should describe the others."""
    return ODD_ERROR * np.arcsinh(log_errors / ODD_ERROR)


def _described(setups: Sequence[TimedCluster]) -> pd.DataFrame:
    frame = pd.DataFrame(
        row._asdict() | {"link": _slowest_link(cluster), "transport": transport}
        for cluster, transport, timings in setups
        for row in timings
    )
    sizes = pd.cut(frame["size_bytes"], [0, *TRAINING_BYTES, math.inf], labels=["small", "training", "huge"])
    return frame.assign(size=sizes)


def _slowest_link(cluster: Cluster) -> str:
    return str(cluster.network.kind if cluster.nodes > 1 else cluster.interconnect.kind)
