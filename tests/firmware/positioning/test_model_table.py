"""Validation of a model table, and the search for an anchor's id."""

import struct

import pytest

from radiofix_codegen.generate import generate_program
from radiofix_codegen.model.anchor_ids import encode_anchor_id
from radiofix_node.positioning.model_table import Table, TableError
from support.buildings import get_trained_model


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:7], "truncated"),
        (lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:], "corrupt"),
        (lambda data: data[:4] + struct.pack("<H", 99) + data[6:], "newer"),
        (lambda data: b"x,y" + data, "not a radiofix table"),
    ],
)
def test_an_invalid_table_is_rejected_with_its_cause(corrupt, cause):
    with pytest.raises(TableError, match=cause):
        Table(corrupt(generate_program(get_trained_model()).table))


def test_a_table_finds_each_of_its_anchors_and_no_other():
    model = get_trained_model("campus")
    table = Table(generate_program(model).table)
    for index, name in enumerate([*model.anchors, "ap", "ap1000"]):
        expected_index = index if name in model.anchors else -1
        assert table.find_anchor(b"??" + encode_anchor_id(name), 2, len(name)) == expected_index
