"""An edit of site.toml changes only the edited entry."""

import tomllib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import radiofix.site
from radiofix.site.document import SiteDocument

TEMPLATE = Path(radiofix.site.__file__).with_name("template.toml").read_text()
KITCHEN = '[[zones]]\nname = "Kitchen"\npolygon = [[6, 0], [12, 0], [12, 4], [6, 4]]\n'
ENTRY = {"name": "New"}


def remove_entry(text, key, index):
    (document := SiteDocument(text)).remove_entry(key, index)
    return document.to_text()


def append_entry(text, key):
    (document := SiteDocument(text)).append_entry(key, ENTRY)
    return document.to_text()


def get_comments(text):
    return [line for line in text.splitlines() if line.startswith("#")]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_removing_an_entry_keeps_the_comment_on_the_next(newline):
    text = TEMPLATE.replace('[[zones]]\nname = "Bedroom"', '# Measured in May.\n[[zones]]\nname = "Bedroom"')
    expected = text.replace(KITCHEN + "\n", "")
    assert remove_entry(text.replace("\n", newline), "zones", 1) == expected.replace("\n", newline)


@pytest.mark.parametrize("prefix", ["", "zones = []\n"])
def test_the_first_room_is_a_table_under_its_section_comment(prefix):
    text = append_entry(TEMPLATE, "tags")
    for _ in range(3):
        text = remove_entry(text, "zones", 0)
    text = append_entry(prefix + text, "zones")
    assert text.startswith("# A radiofix site.")
    assert 'cover their union.\n[[zones]]\nname = "New"\n\n# `radiofix flash --role tag`' in text
    assert text.endswith('below.\n[[tags]]\nname = "New"\n')


def test_a_new_entry_goes_between_the_comments_of_its_neighbours():
    assert '# y_axis = "up"\n\n[[floors]]\nname = "New"\n\n# One entry for' in append_entry(TEMPLATE, "floors")
    assert 'y = 7.5\n\n[[anchors]]\nname = "New"\n\n# Rooms, or' in append_entry(TEMPLATE, "anchors")


def test_interleaved_tables_and_multiline_values_are_unchanged():
    text = "[[anchors]]\nname = '''\n[[zones]]\n# a'''\n# b\n[[zones]]\npolygon = [\n[0, 0],\n]\n"
    text += "# c\n[[anchors]]\nx = 1\n"
    assert SiteDocument(text).to_text() == text
    assert remove_entry(text, "anchors", 1) == text.removesuffix("[[anchors]]\nx = 1\n")


def test_an_inline_array_stays_inline():
    text = remove_entry(append_entry('zones = [{name = "Old"}]  # note\n', "zones"), "zones", 0)
    assert text == 'zones = [{name = "New"}]  # note\n'


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(["floors", "anchors", "zones", "tags", "devices"]), st.integers(0, 5))))
def test_any_sequence_of_edits_keeps_every_comment_and_every_other_entry(operations):
    text, expected = TEMPLATE, tomllib.loads(TEMPLATE)
    for key, index in operations:
        entries = expected.setdefault(key, [])
        if index < len(entries):
            text = remove_entry(text, key, index)
            del entries[index]
        else:
            text = append_entry(text, key)
            entries.append(ENTRY)
    assert tomllib.loads(text) == {key: value for key, value in expected.items() if value != []}
    assert get_comments(text) == get_comments(TEMPLATE)
