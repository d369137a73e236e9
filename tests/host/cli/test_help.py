"""The help lists every command under a task, and describes every option."""

import re

import click

from radiofix.cli import cli
from support.commands import run_command


def test_every_command_is_listed_once_under_its_task():
    sections = dict(re.findall(r"(?m)^(\w.*):\n((?:  .*\n)+)", run_command("--help")))
    del sections["Options"]
    names_by_task = {task: re.findall(r"(?m)^  (\w+)", rows) for task, rows in sections.items()}
    assert sorted(name for names in names_by_task.values() for name in names) == sorted(cli.commands)
    assert names_by_task["Query the log"] == ["replay", "history", "forget"]


def test_every_option_has_a_description():
    for command in (*cli.commands.values(), *cli.commands["energy"].commands.values()):
        for option in command.params:
            if isinstance(option, click.Option):
                assert option.help and option.help[0] != "[", (command.name, option.name)
