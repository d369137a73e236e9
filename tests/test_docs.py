"""The manual's commands run, and its links and tables match the product."""

import re
import runpy
import tomllib
from pathlib import Path

import pandas as pd
import pytest

from radiofix.cli import cli
from radiofix.gateway import ports
from radiofix.site import Anchor, Device, Floor, Site, Tag
from radiofix.site.boards import list_board_names, load_board
from support.buildings import get_building
from support.commands import run_command
from support.manual import ROOT, read_code_blocks, read_shell_commands
from support.sites import make_site, start_virtual_site

PAGES = sorted(str(path.relative_to(ROOT)) for path in [*ROOT.glob("[RC]*.md"), *ROOT.glob("docs/*.md")])
# Getting started has a test of its own.
PAGES_WITH_COMMANDS = [
    page
    for page in PAGES
    if "getting" not in page and any(command[0] == "radiofix" for command in read_shell_commands(page))
]


@pytest.fixture
def input_files():
    """Write the files that the manual's examples read to the working directory."""
    building = get_building()
    building.simulate_survey().to_frame().to_csv("survey.csv", index=False)
    building.simulate_walk(50).to_frame().to_csv("walk.csv", index=False)
    pd.DataFrame(building.anchors.xy_m, building.anchors.names, ["x", "y"]).to_csv("anchors.csv", index_label="id")
    Path("capture.csv").write_text("Timestamp(ms),Current(uA)\n0,100\n1,200\n")


@pytest.mark.parametrize("page", PAGES_WITH_COMMANDS)
def test_the_commands_on_a_page_run(page, input_files, real_micropython, monkeypatch):
    site = make_site()
    with start_virtual_site(site, key=site.load_key()) as (_, port):
        monkeypatch.setattr(ports, "list_attached_ports", lambda: {port: "USB Serial"})
        for program, *arguments in read_shell_commands(page):
            assert program in ("make", "pip") or run_command(*arguments)


def test_the_library_example_runs(input_files, capsys):
    exec(read_code_blocks("docs/library.md", "python")[0], {})
    assert "ok" in capsys.readouterr().out
    assert Path("bundle/kernel.mpy").exists()


@pytest.mark.parametrize("page", PAGES)
def test_link_targets_exist(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists()
        assert not heading or re.search(rf"(?im)^#+ {heading.replace('-', ' ')}$", path.read_text().replace("`", ""))


def test_every_command_key_and_pin_is_documented():
    assert all(f"`{name}`" in (ROOT / "docs/commands.md").read_text() for name in cli.commands)
    keys = {*Site.model_fields, *Anchor.model_fields, *Floor.model_fields, *Tag.model_fields, *Device.model_fields}
    assert all(re.search(rf"`\[*{key}\]*`", (ROOT / "docs/site-file.md").read_text()) for key in keys)
    for board in map(load_board, list_board_names()):
        pins = " | ".join(", ".join(map(str, group)) for group in (board.phase_pins, board.i2c_pins))
        assert f"| `{board.name}` | {pins} |" in (ROOT / "docs/boards.md").read_text()


@pytest.mark.parametrize("page", PAGES)
def test_source_paths_exist(page):
    paths = re.findall(r"`((?:host|codegen|firmware|benchmarks|tests)/[\w/.]*)`", (ROOT / page).read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES if page != "README.md" and f"]({page})" not in readme] == []


def test_the_architecture_page_shows_the_enforced_layers():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    enforced_layers = [
        layer.replace(" | ", ", ")
        for contract in contracts
        if "containers" in contract
        for layer in contract["layers"]
        if layer != "__main__"
    ]
    package_tree = read_code_blocks("docs/architecture.md", "text")[1]
    assert re.findall(r"(?m)^  (\S.*?)  ", package_tree) == enforced_layers


def test_the_api_reference_is_current():
    expected = runpy.run_path(str(ROOT / "docs/generate_api_reference.py"))["format_api_reference"]()
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == expected, "run `make api-reference`"


def test_the_troubleshooting_page_quotes_existing_messages():
    source = "".join(path.read_text() for path in [*ROOT.glob("host/**/*.py"), *ROOT.glob("firmware/**/*.py")])
    symptoms = " ".join(re.findall(r"(?m)^\| (.*?) \|", (ROOT / "docs/troubleshooting.md").read_text()))
    fragments = [fragment for quote in re.findall(r"`(.*?)`", symptoms) for fragment in quote.split("...")]
    assert fragments
    assert [fragment for fragment in fragments if fragment not in source] == []
