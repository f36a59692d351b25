"""A user's file as text, however it was saved. Faults are `ValueError`s whose cause is fit to show."""

import codecs
import io
import re
from pathlib import Path

from simdist.scenario.words import format_size

_CHUNK_BYTES = 2**20
_SAMPLE_BYTES = 2**16
_MOST_CONTROL_SHARE = 0.05  # random bytes have 0.09

_MARKS = {  # UTF-32's begins like UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    rb"PK\x03\x04": "a workbook or a zip archive; save it as text or CSV, or unpack it",
    rb"\xd0\xcf\x11\xe0": "an Office document; save it as text or CSV",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|(?s:.){257}ustar[\0 ]": "an archive; unpack it first",
    rb"%PDF-": "a PDF document",
}
_CONTROL = re.compile(r"\x00+|[\x01-\x06\x0e-\x19\x1c-\x1f]")  # not those that terminals use
_NOT_UTF8 = re.compile(r"[\udc80-\udcff]+")
_FENCE = re.compile(r"^```[^\r\n]*", re.MULTILINE)
_HOLE = re.compile(r"\x00{4,}")


def read_text(path: Path, most_bytes: int) -> str:
    return decode(read_bytes(path, most_bytes))


def read_bytes(path: Path, most_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = None if path.stat().st_size > most_bytes else read_at_most(file, most_bytes)
    except OSError as error:
        cause = "it is a folder, not a file" if isinstance(error, IsADirectoryError) else error.strerror
        raise ValueError(f"cannot be read: {cause}") from None
    if content is None:
        raise ValueError(f"larger than the limit of {format_size(most_bytes, binary=True)} for such a file")
    return content


def read_at_most(stream: io.BufferedIOBase, most_bytes: int) -> bytes | None:
    """All of `stream`, or None if it holds more. A pipe or an archive does not tell its size beforehand."""
    content = io.BytesIO()
    while chunk := stream.read(_CHUNK_BYTES):
        content.write(chunk)
        if content.tell() > most_bytes:
            return None
    return content.getvalue()


def decode(content: bytes) -> str:
    """The text, without byte-order marks and stray NULs. Line ends stay as they are."""
    for signature, what in _NOT_TEXT.items():
        if re.match(signature, content):
            raise ValueError(f"not a text file, but {what}")
    encoding = _wide_encoding(content[:_SAMPLE_BYTES])
    sample = content[:_SAMPLE_BYTES].decode(encoding or "latin-1", errors="replace")
    if len(_CONTROL.findall(sample)) > _MOST_CONTROL_SHARE * len(_HOLE.sub("", sample)):
        raise ValueError("not a text file, but binary data")
    text = _tidied(content.decode(encoding, errors="replace") if encoding else _narrow_text(content))
    if not text or text.isspace():
        raise ValueError("the file is empty")
    return text


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero half of nearly every character.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _narrow_text(content: bytes) -> str:
    """UTF-8, and Windows-1252 for any bytes that are not: a log may mix the two."""
    try:
        return content.decode()
    except UnicodeDecodeError:
        return _NOT_UTF8.sub(
            lambda found: found[0].encode(errors="surrogateescape").decode("cp1252", errors="replace"),
            content.decode(errors="surrogateescape"),
        )


def _tidied(text: str) -> str:
    if "\0" in text:
        # A crash leaves a run of NULs in place of lost text, whose two sides must not join.
        text = _HOLE.sub("\n", text).replace("\0", "")
    # Joined files have marks inside, web pages give no-break spaces, and Ctrl-Z ends old Windows files.
    text = text.replace("\ufeff", "").replace("\u00a0", " ").rstrip("\x1a")
    return _FENCE.sub("", text) if text.startswith("```") else text  # copied from a chat or a page
