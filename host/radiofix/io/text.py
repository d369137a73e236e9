"""Decodes the text files that users supply."""

lazy import chardet

from ..errors import RadiofixError

# What editors and spreadsheets save. With more candidates, a short file can be taken for another code page.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")


def detect_encoding(data: bytes, source_name: object) -> str:
    """Return the codec of `data`: UTF-8, UTF-16 or Windows-1252. Raises RadiofixError if `data` is binary."""
    encoding = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)["encoding"]
    if encoding is None:
        raise RadiofixError(f"{source_name}: not a text file; save it as UTF-8")
    return encoding


def decode_text(data: bytes, source_name: object) -> str:
    """Return `data` as text, without a byte order mark. Raises RadiofixError, naming the source, if it is binary."""
    return data.decode(detect_encoding(data, source_name), errors="replace")
