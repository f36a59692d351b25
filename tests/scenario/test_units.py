import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from simdist import units
from simdist.units import parse_duration, parse_rate, parse_size


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (parse_rate, "1 Gb/s", 125e6),
        (parse_rate, "100Gbps", 12.5e9),
        (parse_rate, "10 gbps", 1.25e9),
        (parse_rate, "25 Gbit/s", 3.125e9),
        (parse_rate, "940 Mbits/sec", 117.5e6),
        (parse_rate, "13 GB/s", 13e9),
        (parse_rate, "13 GBps", 13e9),
        (parse_rate, " 2 GiB / s ", 2 * 1024**3),
        (parse_rate, "1e3 MB/s", 1e9),
        (parse_size, "0 B", 0),
        (parse_size, "25 MB", 25e6),
        (parse_size, "25MiB", 26_214_400),
        (parse_size, "1.5 KB", 1500),
        (parse_size, "8 Mbit", 1e6),
        (parse_duration, "0.1 ms", 1e-4),
        (parse_duration, "5 \u00b5s", 5e-6),
        (parse_duration, "2 min", 120),
    ],
)
def test_reads_a_quantity(parse, text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize("text", [10, "10", "10 gb/s", "10G", "10 Gb", "10 GBPS"])
def test_an_unclear_rate_is_refused_with_both_readings(text):
    with pytest.raises(ValueError, match=r"10 Gb/s.*10 GB/s"):
        parse_rate(text)


@pytest.mark.parametrize(
    ("parse", "text", "cause"),
    [
        (parse_size, 25, "25 B for bytes or 25 MB"),
        (parse_size, "25 mb", "25 MB for bytes or 25 Mbit for bits"),
        (parse_size, "25 Mb", "ambiguous"),
        (parse_size, "1 GB/s", "not a known unit"),
        (parse_duration, 5, "5 us for microseconds or 5 s"),
        (parse_duration, "5 m", "not a unit of time"),
        (parse_rate, "-1 GB/s", "negative"),
        (parse_rate, "1e999 GB/s", "too large"),
        (parse_rate, "nan GB/s", "expected a number"),
        (parse_rate, "1,500 GB/s", "may mean 1500 or 1.500"),
        (parse_rate, True, "expected a number"),
    ],
)
def test_refusals_name_the_cause(parse, text, cause):
    with pytest.raises(ValueError, match=cause):
        parse(text)


@pytest.mark.parametrize("kind", [units.Rate, units.Size, units.Duration])
def test_any_value_is_written_so_that_it_reads_back_exactly(kind):
    adapter = TypeAdapter(kind)

    @settings(derandomize=True, deadline=None, database=None)
    @given(st.floats(min_value=0, allow_infinity=False))
    def check(value):
        assert adapter.validate_python(adapter.dump_python(value, mode="json")) == value

    check()


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        *((units.Rate, rate) for rate in ["1 Gb/s", "100 Gb/s", "400 Gb/s", "13 GB/s", "300 GB/s"]),
        *((units.Size, size) for size in ["0 B", "25 MiB", "500 MB"]),
        (units.Duration, "50 us"),
    ],
)
def test_usual_values_keep_their_spelling(kind, text):
    adapter = TypeAdapter(kind)
    assert adapter.dump_python(adapter.validate_python(text), mode="json") == text
