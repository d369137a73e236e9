"""The command line: one module for each group of commands. Imports are lazy, so that `--help` is quick."""

import io
import logging
import signal
import sys

import click

from radiofix_node.protocol.messages import VERSION

from ..errors import RadiofixError, describe_os_error
from . import energy, evaluation, logs, models, monitoring, provisioning, simulation, sites

_EXIT_FAILURE = 1
_EXIT_INTERRUPTED = 128 + signal.SIGINT
_COMMANDS_BY_TASK: dict[str, tuple[click.Command, ...]] = {
    "Simulate without hardware": simulation.COMMANDS,
    "Configure a site": sites.COMMANDS,
    "Provision boards": provisioning.COMMANDS,
    "Build a positioning model": models.COMMANDS,
    "Locate scans and evaluate models": evaluation.COMMANDS,
    "Monitor a running site": monitoring.COMMANDS,
    "Query the log": logs.COMMANDS,
    "Measure energy use": energy.COMMANDS,
}


class _TaskGroup(click.Group):
    """A group whose help lists its commands in a section for each task."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the sections, with the summaries of all commands in one column."""
        name_width = max(map(len, self.commands))
        for task, commands in _COMMANDS_BY_TASK.items():
            rows = [(f"{command.name:<{name_width}}", command.get_short_help_str(sys.maxsize)) for command in commands]
            with formatter.section(task):
                formatter.write_dl(rows)


@click.group(
    cls=_TaskGroup,
    commands=[command for commands in _COMMANDS_BY_TASK.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(VERSION, prog_name="radiofix")
def cli() -> None:
    """RSSI-based indoor positioning that runs on the tag. Start with `radiofix demo`."""


def main() -> None:
    """Run the command line and exit. An error is one line on standard error, with a non-zero exit code."""
    logging.basicConfig(format="%(message)s", level=logging.ERROR)
    for package in ("radiofix", "radiofix_codegen"):
        logging.getLogger(package).setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a service manager gets the same clean stop as Ctrl-C
    try:
        sys.exit(cli.main(standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        return
    except click.ClickException as error:
        message, exit_code = error.format_message(), error.exit_code
    except click.Abort:
        message, exit_code = "interrupted", _EXIT_INTERRUPTED
    except RadiofixError as error:
        message, exit_code = str(error), _EXIT_FAILURE
    except OSError as error:
        message, exit_code = describe_os_error(error), _EXIT_FAILURE
    except MemoryError:
        message, exit_code = "out of memory; try a smaller file", _EXIT_FAILURE
    click.echo(f"radiofix: {' '.join(message.split())}", err=True)
    sys.exit(exit_code)
