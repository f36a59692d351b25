"""A machine's smallest published run, as calibration for its larger ones. `pytest -s` prints the errors."""

from collections import defaultdict
from statistics import median

import pytest

from simdist.prediction.collectives import collective_table
from simdist.scenario.calibration import Calibration, MeasuredCurve, MeasuredPoint, write_calibration
from simdist_calibration.fitting.collectives import TimedCluster, read_setups
from tests.cost.test_collective_accuracy import TABLES

pytestmark = pytest.mark.skipif(not TABLES.is_dir(), reason="the published collective timings are not here")


def machines(between_nodes):
    """For each machine and collective, its runs from the smallest up."""
    by_machine = defaultdict(list)
    for cluster, transport, timings in read_setups(TABLES):
        for source, op in dict.fromkeys((row.source, row.op) for row in timings):
            rows = [row for row in timings if (row.source, row.op) == (source, op)]
            if len(rows) > 2 and (cluster.nodes > 1) == between_nodes and cluster.nodes <= 64:
                machine = cluster.model_copy(update={"nodes" if between_nodes else "gpus_per_node": 1})
                by_machine[source, repr(machine), transport, op].append(
                    TimedCluster(cluster, transport, rows)
                )
    return [
        sorted(runs, key=lambda run: run.cluster.nodes * run.cluster.gpus_per_node)
        for runs in by_machine.values()
    ]


def save(run, path):
    points = [MeasuredPoint(size_bytes=row.size_bytes, seconds=row.seconds) for row in run.timings]
    ranks = {"nodes": run.cluster.nodes, "ranks_per_node": run.cluster.gpus_per_node}
    curve = MeasuredCurve(transport=run.transport, op=run.timings[0].op, points=points, **ranks)
    write_calibration(Calibration(curves=[curve]), path)
    return str(path)


def error(run, rows, *calibration):
    cluster = run.cluster.model_copy(update={"calibration": calibration})
    timed = collective_table(cluster, rows[0].op, [row.size_bytes for row in rows], run.transport)
    return median(abs(one.seconds / row.seconds - 1) for one, row in zip(timed, rows, strict=True))


@pytest.mark.parametrize("large", [True, False], ids=["from 4 MB up", "below 4 MB"])
@pytest.mark.parametrize("between_nodes", [True, False], ids=["more nodes", "more GPUs of one node"])
def test_a_scaled_curve_is_better_than_none(between_nodes, large, tmp_path):
    scaled, blind = [], []
    for number, (smallest, *larger) in enumerate(machines(between_nodes)):
        for run in larger:
            if rows := [row for row in run.timings if (row.size_bytes >= 4e6) == large]:
                scaled.append(error(run, rows, save(smallest, tmp_path / f"{number}.json")))
                blind.append(error(run, rows))
    print(f"{len(scaled)} curves: {median(scaled):.1%}, and {median(blind):.1%} without calibration")
    assert median(scaled) < median(blind)
