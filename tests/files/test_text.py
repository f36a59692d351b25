import codecs
import random

import pytest

from simdist.files.text import decode, read_text

TEXT = "name: café\r\nlatency: 5 µs\r\n"
LOG = "step 1: 250.5 samples/s\n" * 5


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_every_encoding_gives_the_same_text(encoding):
    assert decode(TEXT.encode(encoding)) == TEXT


def test_a_stray_byte_does_not_spoil_the_utf8_around_it():
    assert decode("5 µs ".encode() + b"\x81 caf\xe9") == "5 µs \ufffd café"


def test_joined_files_lose_all_their_marks():
    assert decode((codecs.BOM_UTF8 + LOG.encode()) * 2) == LOG * 2


def test_a_log_with_stray_nuls_is_still_a_log():
    assert decode(b"\0" + LOG.encode().replace(b":", b":\0", 2)) == LOG


def test_the_two_sides_of_a_hole_do_not_join_into_one_number():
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


def test_a_fence_is_dropped_after_a_byte_order_mark_too():
    assert decode("```yaml\nmodel: gpt2\n```".encode("utf-8-sig")).strip() == "model: gpt2"
