"""Prints metrics and tables, and prompts for confirmation."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress

import click
lazy from rich import box
lazy from rich.console import Console
lazy from rich.table import Table
lazy from rich.text import Text

from ..errors import RadiofixError

_REDIRECTED_WIDTH = 300  # columns, so that a table in a file or a pipe is not wrapped


def print_metrics(metrics: Mapping[str, object], as_json: bool) -> None:
    """Print `metrics` as one JSON object, or print its scalar values as aligned lines of name and value."""
    if as_json:
        click.echo(json.dumps(metrics))
        return
    name_width = max(map(len, metrics))
    for name, value in metrics.items():
        if not isinstance(value, dict | list):
            click.echo(f"{name:<{name_width}}  {format_cell(value)}")


def format_cell(value: object) -> str:
    """Return `value` for display: a float with four significant digits, thousands separators, and "-" for None."""
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:,.0f}"
    return f"{value:,}" if type(value) is int else str(value)


def build_table(rows: Sequence[Mapping[str, object]], title: str | None = None) -> Table:
    """Return a table of `rows`, whose columns are the keys of the first row."""
    table = Table(*(rows[0] if rows else ()), title=title, box=box.SIMPLE_HEAD)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(Text(format_cell(value)) for value in row.values()))  # Text, so that a name is never markup
    return table


def print_table(rows: Sequence[Mapping[str, object]], title: str | None = None) -> None:
    """Print `rows` as a table on standard output."""
    console = Console()
    if not console.is_terminal:
        console.width = _REDIRECTED_WIDTH
    console.print(build_table(rows, title))


def require_confirmation(question: str) -> None:
    """Ask `question` on standard error, and raise RadiofixError unless the answer is yes."""
    with suppress(click.Abort):
        if click.confirm(question, err=True):
            return
    click.echo(err=True)
    raise RadiofixError(f"nothing was changed. {question} If so, answer y or give --yes")
