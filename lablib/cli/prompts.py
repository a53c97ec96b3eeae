"""Prompts as people save them: one to a line, in UTF-8 or UTF-16."""

import codecs
import itertools
import re
import reprlib
import sys
from contextlib import suppress
from pathlib import Path

from ..decoder.machinery.limits import MOST_ROWS

MOST_BYTES = 64 << 20
_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it goes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_prompts(path: str) -> list[str]:
    """The lines of a file, or for "-" of standard input, without the blank ones."""
    origin = "standard input" if path == "-" else path
    try:
        source = sys.stdin.fileno() if path == "-" else Path(path).expanduser()
        with open(source, "rb", closefd=path != "-") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read prompts from {origin}: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise ValueError(f"{origin} is larger than {MOST_BYTES >> 20} MB: split it")
    lines = (match[0].lstrip("\ufeff") for match in re.finditer(r"[^\r\n]+", _decode(data, origin)))
    prompts = list(itertools.islice(filter(str.strip, lines), MOST_ROWS + 1))
    if len(prompts) > MOST_ROWS:
        raise ValueError(f"{origin} has more than {MOST_ROWS:,} prompts: split it")
    return prompts


def parse_ids(line: str, what: str, context: int) -> list[int]:
    words = line.replace(",", " ").split(maxsplit=context)
    if len(words) > context:
        raise ValueError(f"{what} has more than {context} ids, beyond the context of {context}: shorten it")
    # A spreadsheet fills out a short row with commas. An empty cell anywhere else is an id that is missing.
    has_empty_cell = "," in line and re.search(r"(^|,)\s*,", line.rstrip(", \t") + ",")
    if not has_empty_cell:
        with suppress(ValueError):
            return [int(word) for word in words]
    raise ValueError(
        f"with --ids a prompt is whole numbers, such as '12 7 30', but {what} is {reprlib.repr(line)}"
    )


def _decode(data: bytes, origin: str) -> str:
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data:  # UTF-16 with no mark: every other byte of its ASCII is zero
        encoding = "utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le"
        if max(data[::2].count(0), data[1::2].count(0)) < len(data) / 8:
            raise ValueError(f"{origin} has NUL bytes, so it is not plain text: save it as UTF-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        byte = data[error.start : error.start + 1]
        guess = "it may be cut short"
        if encoding == "utf-8" and error.reason != "unexpected end of data":
            guess = f"it may be Windows-1252 or Latin-1, where that is {byte.decode('cp1252', 'replace')!r}"
        raise ValueError(
            f"{origin} is not valid {encoding.upper()} at line {line}, byte 0x{byte.hex()}: {guess}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ValueError(f"{origin} has NUL characters, so it is not plain text: save it as UTF-8")
    return text
