"""Reading a text file, and a question, whose encoding nobody stated."""

import math
import os
import re
import unicodedata
from pathlib import Path

from charset_normalizer import from_bytes

MOST_BYTES = 2**27  # far beyond any model's context, and an end to an endless stream

# Formats that can pass for text.
_SIGNATURES = {b"%PDF-": "a PDF", b"{\\rtf": "an RTF file"}
# Text may hold bells, backspaces, tabs, line and page breaks, DOS's end mark and terminal escapes.
_CONTROL = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")


def read_document(path: Path) -> str:
    """The file's text, the same however it was saved."""
    try:
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        if path.is_dir():
            raise OSError(f"{path} is a folder; --file wants a text file") from None
        if isinstance(error, FileNotFoundError):
            raise OSError(f"{path} does not exist") from None
        raise OSError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise ValueError(f"{path} is larger than {MOST_BYTES >> 20} MiB, which is longer than any model's context")
    for signature, kind in _SIGNATURES.items():
        if data.startswith(signature):
            raise ValueError(f"{path} is {kind}, not text; save it as plain text first")
    if not (text := _normalise(_decode(str(path), data))):
        raise ValueError(f"{path} is empty")
    return text


def read_question(argument: str) -> str:
    """Python keeps the bytes of an argument that the locale cannot decode, as characters that no tokenizer takes."""
    if not (text := _normalise(_decode("--ask", os.fsencode(argument)))):
        raise ValueError("--ask must hold a question, got an empty text")
    return text


def _normalise(text: str) -> str:
    """Drops differences that a reader cannot see and a tokenizer would."""
    text = text.replace("\ufeff", "").replace("\xa0", " ").rstrip("\x1a")
    # Without the look-behind, a long run of carriage returns takes quadratic time.
    lines = re.split("(?<!\r)\r+\n|[\r\n]", text)
    return unicodedata.normalize("NFC", "\n".join(line.rstrip(" \t") for line in lines)).strip()


def _decode(name: str, data: bytes) -> str:
    # Any bytes spell something in unmarked UTF-16, but real text in it has a NUL in every space and line end.
    encodings = ["utf_16", "utf_32", *(("utf_16_le", "utf_16_be") if b"\0" in data else ("utf_8", "cp1252"))]
    readings = from_bytes(data, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False)
    # Valid UTF-8 and a byte-order mark are proof however odd the text looks. Any other reading must look like text.
    proven = [found for found in readings if found.bom or "utf_8" in found.could_be_from_charset]
    likely = (found for found in readings if found.chaos < 0.2 and (b"\0" in data or not _is_garbled(data)))
    if (best := next(iter(proven or likely), None)) is not None and not _CONTROL.search(str(best)):
        return str(best)
    control = _CONTROL.search(data.decode("latin-1"))
    why = f" (byte {control.start()} is 0x{ord(control[0]):02x})" if control else ""
    raise ValueError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252{why}; save it as plain UTF-8 text")


def _is_garbled(data: bytes) -> bool:
    """Whether Windows-1252 would misread damaged UTF-8, or another alphabet's words. Amid English they score well."""
    in_ascii, in_utf8 = (len(data.decode(encoding, "ignore").encode()) for encoding in ("ascii", "utf-8"))
    return in_utf8 - in_ascii > len(data) - in_utf8 or re.search(rb"[\xc0-\xff]{5}", data) is not None
