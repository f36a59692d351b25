import codecs
import random

import pytest

import simdist
from simdist.files.text import read_text

LOG = "step 1: 250.5 samples/s\n" * 5


@pytest.fixture
def decode(tmp_path):
    def decode(content):
        (tmp_path / "file").write_bytes(content)
        return read_text(tmp_path / "file", 10**6)

    return decode


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("word", ["é", "µs", "×", "€", "ÅÄÖ", "Zürich – “8×H100”", "coding: latin-1 €"])
def test_short_and_long_files_give_the_same_text_in_every_encoding(decode, encoding, word):
    for text in (f"name: {word}", f"name: {word}\n", f"\x1b[32m{word}\x1b[0m\r\n", f"{LOG * 50}{word}"):
        assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_scenario_keeps_its_name_and_its_units(tmp_path, encoding):
    text = "name: café 2×8\r\nmodel: alexnet\r\ncluster: {gpu: t4, network: {latency: 5 µs}}\r\n"
    (tmp_path / "job.yaml").write_bytes(text.encode(encoding))
    scenario = simdist.predict(tmp_path / "job.yaml").to_dict()["scenario"]
    assert (scenario["name"], scenario["cluster"]["network"]["latency"]) == ("café 2×8", "5 us")


def test_a_log_with_a_stray_byte_or_half_a_character_keeps_its_figures(decode):
    assert decode("5%|█▏ ".encode() + b"\x81\n" + LOG.encode()).endswith(LOG)
    assert decode(LOG.encode("utf-16")[:-1]).endswith(LOG)


def test_joined_files_lose_all_their_marks(decode):
    assert decode((codecs.BOM_UTF8 + LOG.encode()) * 2) == LOG * 2


def test_a_log_with_stray_nuls_is_still_a_log(decode):
    assert decode(b"\0" + LOG.encode().replace(b":", b":\0", 2)) == LOG


def test_the_two_sides_of_a_hole_do_not_join_into_one_number(decode):
    assert decode(f"{LOG}step 2: 25".encode() + bytes(4096) + b"7.5").endswith("25\n7.5")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (codecs.BOM_UTF16_LE + " \n".encode("utf-16-le"), "empty"),
        (bytes(100), "binary"),
        (random.Random(0).randbytes(5000), "binary"),
        (b"PK\x03\x04" + LOG.encode(), "workbook"),
        (b"log.txt".ljust(257, b"\0") + b"ustar\0" + LOG.encode() * 9, "unpack it"),
        (b"x" * 2049, "limit of 2 KiB"),
    ],
    ids=range(7),
)
def test_what_is_not_text_is_refused(tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_text(tmp_path / "file", 2048 if "limit" in cause else 10**6)


@pytest.mark.parametrize(("name", "cause"), [(".", "a folder"), ("absent", "No such file")])
def test_what_is_not_a_file_is_refused(tmp_path, name, cause):
    with pytest.raises(ValueError, match=f"cannot be read: .*{cause}"):
        read_text(tmp_path / name, 100)


def test_a_fence_is_dropped_after_a_byte_order_mark_too(decode):
    assert decode("```yaml\nmodel: gpt2\n```".encode("utf-8-sig")).strip() == "model: gpt2"
