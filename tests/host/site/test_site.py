"""Creating and validating a site file."""

import os
from pathlib import Path

import pytest

from support.commands import get_error_message, run_command


def test_init_stores_the_key_privately_and_never_replaces_it():
    run_command("init", "home")
    key = Path("home/site.key").read_text()
    assert key.strip() not in Path("home/site.toml").read_text()
    assert os.stat("home/site.key").st_mode & 0o077 == 0
    assert "exists" in get_error_message("init", "home")
    assert Path("home/site.key").read_text() == key


@pytest.mark.parametrize(
    ("original_text", "edited_text", "expected_text"),
    [
        ("channel = 6", "channel = 60", "channel"),
        ("interval_s = 2", "intervall_s = 2", "intervall_s: no such key"),
        ("x = 6.5", 'x = "six"', "anchors[3].x"),
        ("x = 6.5", "x = 6,5", "line"),
        ('name = "hall"', 'name = "Desk"', "'desk' is used twice"),
        ("[6, 4], [12, 4], [12, 8], [6, 8]", "[6, 4], [12, 8], [12, 4], [6, 8]", "zones[3]"),
        ("format = 1", "format = 2", "newer"),
    ],
)
def test_an_invalid_site_file_is_rejected_with_its_cause(original_text, edited_text, expected_text):
    run_command("init", ".")
    Path("site.toml").write_text(Path("site.toml").read_text().replace(original_text, edited_text))
    assert expected_text in get_error_message("plan")
