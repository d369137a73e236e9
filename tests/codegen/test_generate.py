"""The generator's overflow check, and the checksum that makes a kernel part of a model's id."""

from dataclasses import replace
from pathlib import Path

import pytest

from radiofix import load_model
from radiofix_codegen.errors import RadiofixError
from radiofix_codegen.generate import compute_code_checksum, generate_program

MODEL_PATH = Path(__file__).parents[1] / "host/stored/2/auto.model"
SOURCE = "_LIMIT = const(5)\ndef step(row, acc):\n    if acc > _LIMIT:\n        acc = ptr16(row)[0]\n    return acc\n"


def test_a_model_whose_sums_could_overflow_is_rejected():
    model = load_model(MODEL_PATH)
    with pytest.raises(RadiofixError, match="overflow"):
        generate_program(replace(model, calibration=replace(model.calibration, radius_scale=1e4)))


@pytest.mark.parametrize(
    ("old", "new"), [("acc", "total"), ("_LIMIT", "_MAX"), (":\n", ":  # a comment\n"), ("def", "\n# a comment\ndef")]
)
def test_the_code_checksum_ignores_names_and_comments(old, new):
    assert compute_code_checksum(SOURCE.replace(old, new)) == compute_code_checksum(SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [("5", "6"), (">", "<"), ("if", "while"), ("ptr16", "ptr32"), ("return acc", "return row"), ("ret", "    ret")],
)
def test_the_code_checksum_covers_the_code(old, new):
    assert compute_code_checksum(SOURCE.replace(old, new)) != compute_code_checksum(SOURCE)
