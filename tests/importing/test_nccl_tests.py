import re
from statistics import median

import pytest

from simdist import ScenarioError, collective_time
from simdist.files.text import open_source
from simdist.importing.links.nccl_runs import read_runs
from simdist.prediction.collectives import collective_table
from tests.importing.reading import read_file, read_text, refusal
from tests.support.link_files import cluster_of, real_files, sample

LOG = sample("nccl_tests.txt")
SIZES = [4**power for power in range(6, 17)]
HEADER = "#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong\n"


def read(text, name="log.txt", **given):
    return read_text(text, {f"cluster.{key}": value for key, value in given.items()}, name)


def table(factor, columns="sum -1", parts=1, verdicts=("0", "0"), sizes=SIZES, rate=5e10, header=HEADER):
    rows = []
    for size in sizes:
        us = 30 + size / rate * 1e6
        timing = f"{us:.1f} {size / us / 1e3:.2f} {factor * size / us / 1e3:.2f}"
        rows.append(
            f"{size} {size // 4 // parts} float {columns} {timing} {verdicts[0]} {timing} {verdicts[1]}\n"
        )
    return header + "".join(rows)


def rank_lines(ranks, host=lambda rank: rank // 8, group=lambda rank: 0):
    line = "#  Rank {} Group {} Pid 7 on n{} device {} [0x{:02x}] NVIDIA H100 80GB HBM3\n"
    return "".join(line.format(rank, group(rank), host(rank), rank % 8, rank % 8) for rank in ranks)


def layout(result):
    return result.facts["op"], result.facts["nodes"], result.facts["gpus_per_node"]


def test_a_whole_log():
    result = read(LOG)
    assert layout(result) == ("all_reduce", 2, 4)
    assert result.facts["peak_bus_bytes_per_s"] == 39.94e9
    assert result.settings == {
        "cluster.gpu": "a100-80gb-sxm",
        "cluster.nodes": 2,
        "cluster.gpus_per_node": 4,
        "cluster.network.kind": "roce",
    }
    assert not result.warnings


@pytest.mark.parametrize(
    "change",
    [
        lambda text: re.sub(r"(?m)^", "[1,0]<stdout>:", text),
        lambda text: re.sub(r"(?m)^", " 12: ", text),
        lambda text: re.sub(r"(?m)^", "2031-05-06T07:08:09.123Z ", text),
        lambda text: re.sub(r"(?m)^ ", "# ", text),
        lambda text: text.replace("      -1    28.20", "      -1node-a:1:1 [0] NCCL INFO Launch\n    28.20"),
    ],
)
def test_prefixes_and_interruptions_change_nothing(change):
    assert read(change(LOG)) == read(LOG)


@pytest.mark.parametrize(
    ("op", "text"),
    [
        ("all_reduce", table(1.75)),
        ("all_reduce", table(1.75, "sum", header="")),
        ("reduce_scatter", table(0.875, parts=8)),
        ("all_gather", table(0.875, "none -1", 8)),
        ("all_to_all", table(0.875, "none -1", 8, ("0", "N/A"))),
        ("broadcast", table(1, "none 0")),
        ("broadcast", table(1, "0", header="")),
        ("send_recv", table(1, verdicts=("N/A", "N/A"))),
        ("send_recv", table(1, "", header="")),
    ],
    ids=range(9),
)
def test_the_columns_tell_the_collective(op, text):
    result = read(rank_lines(range(8)) + text, "all_gather.txt")
    assert (layout(result), result.warnings) == ((op, 1, 8), ())


def test_collectives_that_print_alike_go_by_name_or_draw_a_warning():
    text = rank_lines(range(8)) + table(0.875, "none -1", 8, ("N/A", "N/A"))
    assert read(text).facts["op"] == "all_gather" and "all_to_all" in read(text).warnings[0]
    assert read(text, "alltoall-8.log").facts["op"] == "all_to_all"
    assert read("$ ./build/alltoall_perf -g 8\n" + text).facts["op"] == "all_to_all"


def test_milliseconds_are_told_by_the_rate():
    text = "# bytes N type op time algbw busbw res\n 40000000 10000000 float sum 5.000 8.00 12.00 0e+00\n"
    result = read(text)
    assert (result.facts["ranks"], result.calibration.curves[0].points[0].seconds) == (4, 0.005)


def test_a_layout_that_the_log_hides_is_assumed_aloud_or_given():
    text = table(2 * 31 / 32)
    assert layout(read(text)) == ("all_reduce", 4, 8)
    assert "cluster.gpus_per_node" in read(text).warnings[0]
    assert layout(result := read(text, gpus_per_node=4)) == ("all_reduce", 8, 4)
    assert not result.warnings
    with pytest.raises(ScenarioError, match=r"cluster\.gpus_per_node"):
        read(text, gpus_per_node=6)
    assert layout(read(LOG, gpus_per_node=8)) == ("all_reduce", 2, 4)


@pytest.mark.parametrize(
    ("lines", "nodes"),
    [
        (rank_lines([0, 3, 4], host=lambda rank: rank // 4), 4),
        (rank_lines(range(16), host=lambda rank: rank // 4), 4),
        (rank_lines([0, 7, 8]), 2),
        ("n:1:1 [0] NCCL INFO comm 0x1 rank 0 nRanks 16 nNodes 8 localRanks 2\n", 8),
    ],
    ids=range(4),
)
def test_other_signs_of_the_layout(lines, nodes):
    result = read(lines + table(1.875))
    assert (result.facts["nodes"], result.warnings) == (nodes, ())


def test_nodes_that_share_a_host_name_are_not_one_node():
    result = read(rank_lines(range(16), host=lambda rank: 0) + table(1.875))
    assert result.facts["nodes"] == 2
    assert "cluster.gpus_per_node" in result.warnings[0]


def test_many_ranks_are_more_than_the_rates_can_count():
    result = read(table(2 * 511 / 512))
    assert result.facts["ranks"] == 512
    assert "512" in result.warnings[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (rank_lines(range(32), group=lambda rank: rank % 8) + table(1.5), "NCCL_TESTS_SPLIT"),
        (rank_lines(range(12)) + table(2 * 11 / 12), "unequal"),
        (rank_lines(range(8)) + table(1.75, sizes=SIZES[:3]), "-e 4G"),
    ],
    ids=range(3),
)
def test_runs_that_would_mislead_calibrate_nothing(text, cause):
    result = read(text)
    assert result.calibration is None
    assert cause in result.warnings[-1]


def test_several_runs_give_several_curves():
    ranks = "# Using devices\n" + rank_lines(range(8))
    runs = table(1.75, rate=1e10), table(1, "sum 0"), table(0.875, parts=8), table(1.75)
    result = read("".join(ranks + run for run in runs))
    assert [curve.op for curve in result.calibration.curves] == ["all_reduce", "reduce_scatter"]
    assert result.calibration.curves[0].points[-1].seconds == pytest.approx(2**32 / 5e10, rel=0.001)
    assert "Run 2" in result.warnings[0]
    assert len(result.warnings) == 2


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (LOG[: LOG.index("12032")], "64 MiB"),
        (LOG.replace("0 OK", "3 FAILED"), "wrong values"),
        (LOG.replace("3224.0", "9224.0"), "1 row"),
        (LOG.replace("28.20    0.04    0.06", "928.2    0.00    0.00"), "1 KiB"),
    ],
    ids=range(4),
)
def test_faults_draw_a_warning(text, warning):
    assert warning in read(text).warnings[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LOG[: LOG.index("28.20")], "ends before any timing"),
        (HEADER + "n0: Test NCCL failure common.cu:9 'unhandled system error'", "unhandled system error"),
        (table(0), "one GPU"),
        (table(1, "none 0"), "# Rank"),
        (table(0.875, "none 0", 8), " gather"),
        (rank_lines(range(16)) + table(1.75), "ranks"),
    ],
    ids=range(6),
)
def test_refusals(text, cause):
    assert cause in refusal(text)


@pytest.mark.parametrize("rates", ["0.00 99.00", "99.00 99.00"])
def test_a_row_that_sent_nothing_at_some_rate_is_left_out(rates):
    result = read(table(1.75, header=f"{HEADER}0 0 float sum -1 30.0 {rates} 0 30.0 0.00 0.00 0\n"))
    assert result.facts == read(table(1.75)).facts
    assert "1 row" in result.warnings[0]


def test_a_jump_between_protocols_is_reproduced_and_scaled(tmp_path):
    result = read(LOG)
    cluster = cluster_of(result, tmp_path)
    for point in result.calibration.curves[0].points:
        assert collective_time(cluster, "all_reduce", point.size_bytes) == pytest.approx(point.seconds)
    faster = cluster_of(read(rank_lines(range(8), lambda rank: rank // 4) + table(1.75)), tmp_path)
    (large,) = collective_table(faster | {"nodes": 16}, "all_reduce", [2**32])
    assert 0.55 < large.bus_bytes_per_s / (1.75 * 5e10) <= 1


def test_large_messages_alone_leave_the_usual_delays(tmp_path):
    cluster = cluster_of(read(rank_lines(range(8)) + table(1.75, sizes=[2**30])), tmp_path)
    blind = cluster | {"calibration": None}
    assert collective_time(cluster, "all_reduce", 2**32) == pytest.approx(2**32 / 5e10, rel=0.05)
    assert collective_time(cluster, "all_reduce", 512) == pytest.approx(
        collective_time(blind, "all_reduce", 512), rel=0.01
    )


@real_files("nccl-tests")
def test_real_logs_give_their_facts_and_are_reproduced(path, expected, tmp_path):
    result = read_file(path)
    facts = result.facts
    assert facts["op"].replace("_", "") == expected["op"].replace("_", "")
    assert (facts["ranks"], facts["rows"]) == (int(expected["ranks"]), int(expected["rows"]))
    assert facts["nodes"] == int(expected.get("nodes", facts["nodes"]))
    assert facts["peak_bus_bytes_per_s"] == pytest.approx(float(expected["peak_busbw_oop_GBs"]) * 1e9)
    unit_s = {"us": 1e-6, "ms": 1e-3}[expected["time_unit"]]
    assert facts["largest_s"] == pytest.approx(float(expected["time_at_max_oop"]) * unit_s)
    rows = [row for row in read_runs(open_source(path).lines)[0].rows if row.size_bytes]
    timed = collective_table(cluster_of(result, tmp_path), facts["op"], [row.size_bytes for row in rows])
    assert median(abs(one.seconds / row.seconds - 1) for one, row in zip(timed, rows, strict=True)) < 0.01


@pytest.mark.parametrize("has_header", [True, False])
def test_columns_of_single_iterations_are_not_the_in_place_timing(has_header):
    text = sample("nccl_tests_per_iteration.txt")
    result = read(text if has_header else re.sub(".*algbw.*", "", text))
    assert result.facts["peak_in_place_bus_bytes_per_s"] == result.facts["peak_bus_bytes_per_s"] == 471.91e9
    assert ("i_p99" in " ".join(result.warnings)) == has_header


def test_an_unknown_column_among_the_rates_is_refused_by_name():
    assert "linkbw" in refusal(table(1.75, header=HEADER.replace("busbw", "linkbw busbw")))


def test_a_ranks_device_shows_the_size_of_its_node():
    line = "#  Rank 31 Group  0 Pid 137 on n7 device  3 [0019:06:00] NVIDIA B200\n"
    result = read(line + table(2 * 31 / 32))
    assert layout(result) == ("all_reduce", 8, 4)
