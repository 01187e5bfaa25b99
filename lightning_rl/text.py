"""Turning the bytes of a config or a log into text. They may be UTF-8, UTF-16, UTF-32 or Windows-1252."""

import codecs
import math
import re
from functools import partial
from pathlib import Path

import charset_normalizer

_BLOCK = 2**16
_LONGEST_SAMPLE = 2**22
# No word of a Western language has four accents or signs in a row. Other alphabets do, and so do characters of UTF-8.
_GARBLED = re.compile(rb"[\x80-\xff]{4}|[\xc2\xc3\xc5][\x80-\xbf]|\xe2[\x80-\xbf]{2}")
_PLAIN = re.compile(r"[ -~\s]+", re.ASCII)


def decode(raw: bytes) -> str:
    """Return the text, without a byte-order mark.

    Raises:
        UnicodeError: It is in none of the encodings.
    """
    return raw.decode(_encoding(raw))


def find_encoding(path: Path) -> str:
    """Return the encoding of a file of any size, from its start and from the first stretch that is not ASCII.

    Raises:
        UnicodeError: It is in none of the encodings.
    """
    with path.open("rb") as file:
        sample = file.read(_BLOCK)
        for block in iter(partial(file.read, _BLOCK), b""):
            ends_between_characters = sample[-4:].isascii()
            if (ends_between_characters and not sample.isascii()) or len(sample) > _LONGEST_SAMPLE:
                break
            if not block.isascii():
                sample += block
    return _encoding(sample)


def looks_garbled(name: str) -> bool:
    """Whether a name looks like one in another encoding that was read as Windows-1252.

    Other Latin code pages pass, as their accents are as plausible as the right ones.
    """
    try:
        return bool(_GARBLED.search(name.encode("cp1252")))
    except UnicodeError:
        return False


def _encoding(raw: bytes) -> str:
    allowed = ["utf_8", "utf_16", "utf_32"]
    if b"\0" in raw[:200].rstrip(b"\0"):
        allowed += ["utf_16_le", "utf_16_be"]
    elif not raw.startswith(codecs.BOM_UTF8):
        allowed += ["cp1252"]
    # The library rates a reading by how much it looks like prose, which numbers and signs do not. So it is asked only
    # which readings are valid, and the right one is that with the fewest characters beyond plain ASCII.
    readings = charset_normalizer.from_bytes(
        raw, cp_isolation=allowed, threshold=math.inf, steps=1, chunk_size=32, preemptive_behaviour=False
    )
    if not readings:
        raise UnicodeError("it is not text in UTF-8, UTF-16 or Windows-1252")
    best = min(readings, key=lambda reading: len(_PLAIN.sub("", str(reading))))
    return "utf_8_sig" if best.encoding == "utf_8" else best.encoding
