"""Text is decoded from every encoding that editors and spreadsheets save."""

import pytest

from radiofix import RadiofixError
from radiofix.io.text import decode_text

ENCODERS = {
    "utf-8": str.encode,
    "utf-8 with a BOM": lambda text: text.encode("utf-8-sig"),
    "utf-16 little-endian": lambda text: f"\ufeff{text}".encode("utf-16-le"),
    "utf-16 big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
}


@pytest.mark.parametrize("encoding", ENCODERS)
@pytest.mark.parametrize("template", ["{}", "id,x,y\n{},0,0\n", "a,b\n" + "1,2\n" * 60_000 + "{},3\n"], ids=len)
def test_short_and_long_text_round_trips(encoding, template):
    for word in ("", "a", "é", "€", "½", "°C", "µA", "Büro", "Salão", "œuvre", "Süd\N{RIGHT SINGLE QUOTATION MARK}s"):
        text = template.format(word)
        assert decode_text(ENCODERS[encoding](text), "file") == text


def test_binary_data_is_rejected():
    with pytest.raises(RadiofixError, match=r"plan\.png: not a text file"):
        decode_text(b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "plan.png")
