"""Commands that read or erase the log: replay, history and forget."""

import contextlib
import math
import sys
from datetime import date, datetime, time
from pathlib import Path

import click

from ..errors import RadiofixError, format_names
from .options import PATH, Callback, listen_option, site_option, smooth_option
from .output import require_confirmation
lazy from ..io.model_file import load_model
lazy from ..log.erasure import count_fixes_by_node, erase
lazy from ..log.fix_log import FixLog
lazy from ..monitor import replay
lazy from ..monitor.history import History, format_iso_time, write_csv
lazy from ..monitor.log_selection import FixSelection, filter_visits_by_zone, find_log, find_nodes, find_site_directory
lazy from ..site import SITE_FILE, load_site
lazy from ..site.model_history import ModelHistory
lazy from ..web.maps import serve_replay_map

_log_option = click.option("--log", "log_path", type=PATH, help="The log file.  [default: the site's fixes.db]")
_MAX_TIME_S = 5e10  # the years 385 to 3554, which convert to any time zone
_MAX_LISTED_TAGS = 12  # in the confirmation of `forget`
_LAST_MILLISECOND = time(23, 59, 59, 999_000)


def _parse_time_s(_context: click.Context, option: click.Parameter, text: str | None) -> float:
    """Return --from or --to as Unix time in seconds. A date without a time includes that whole day."""
    is_end = option.name == "end_s"
    if text is None:
        return math.inf if is_end else -math.inf
    try:
        timestamp = datetime.fromisoformat(text)
        with contextlib.suppress(ValueError):  # raised if `text` has a time too
            timestamp = datetime.combine(date.fromisoformat(text), _LAST_MILLISECOND if is_end else time.min)
        return min(max(timestamp.timestamp(), -_MAX_TIME_S), _MAX_TIME_S)
    except ValueError, OverflowError:
        raise click.BadParameter(f"{text!r} is no time; write 2027-01-31 or 2027-01-31T18:30.") from None


def _selection_options(callback: Callback) -> Callback:
    """Add --tag, --from and --to, which `callback` receives as `tag`, `start_s` and `end_s`."""
    for name, parameter, bound in (("--to", "end_s", "end"), ("--from", "start_s", "start")):
        help_text = f"The {bound} of the period, in ISO 8601; local time unless it has an offset. A date is inclusive."
        callback = click.option(name, parameter, callback=_parse_time_s, metavar="TIME", help=help_text)(callback)
    return click.option("--tag", help="Only the tags or devices of this name, including retired ones.")(callback)


def _check_period(start_s: float, end_s: float) -> None:
    if start_s > end_s:
        raise RadiofixError(f"--from ({format_iso_time(start_s)}) is later than --to ({format_iso_time(end_s)})")


@click.command()
@click.argument("log_path", metavar="LOG", type=PATH)
@click.option("--model", "model_path", type=PATH, help="Recompute the fixes from the logged scans with this model.")
@smooth_option
@click.option("--csv", "as_csv", is_flag=True, help="Print the fixes instead of serving the map.")
@_selection_options
@listen_option
@click.option("--site", "site_path", type=PATH, help="The site's directory or site.toml.  [default: the log's]")
def replay_command(
    log_path: Path,
    model_path: Path | None,
    smooth: bool,
    as_csv: bool,
    listen: str,
    site_path: Path | None,
    tag: str | None,
    start_s: float,
    end_s: float,
) -> None:
    """Play logged fixes on the map, or print them as CSV."""
    _check_period(start_s, end_s)
    with FixLog(log_path, create=False) as fix_log:
        if not fix_log.get_time_span_s():
            raise RadiofixError(f"{log_path} has no fixes yet")
        nodes = find_nodes(fix_log, tag)
        model = load_model(model_path) if model_path else None
        if smooth and not model:
            model = ModelHistory(log_path.parent).load_current_model()
            if not model:
                raise RadiofixError("smoothing needs the tags' model; name it with --model")
        selection = FixSelection(fix_log, nodes, start_s, end_s, model, smooth)
        if as_csv:
            replay.write_csv(selection.read_fixes(), sys.stdout)
            return
        notes = ["simulated"] if fix_log.is_simulated else []
        notes += [f"recomputed with {model_path.name}"] if model_path else []
        notes += ["smoothed"] if smooth else []
        serve_replay_map(selection, load_site(site_path or find_site_directory(fix_log)), listen, ", ".join(notes))


@click.command()
@_selection_options
@click.option("--zone", help="Only the visits to this room.")
@_log_option
@click.option("--site", "site_path", type=PATH, help="The site's directory or site.toml.  [default: the log's, or .]")
def history_command(
    tag: str | None, start_s: float, end_s: float, zone: str | None, log_path: Path | None, site_path: Path | None
) -> None:
    """Print the visits to rooms, and the time between them, as CSV."""
    _check_period(start_s, end_s)
    with FixLog(find_log(log_path, site_path or Path()), create=False) as fix_log:
        log_site_directory = find_site_directory(fix_log)
        default_site_path = log_site_directory if (log_site_directory / SITE_FILE).exists() else Path()
        history = History(fix_log, load_site(site_path or default_site_path))
        visits = history.get_visits(find_nodes(fix_log, tag), start_s, end_s)
        write_csv(visits if zone is None else filter_visits_by_zone(history, visits, zone), sys.stdout)


def _describe_erasure(fix_log: FixLog, nodes: list[int] | None, start_s: float, end_s: float) -> str:
    """Return the fix count, the tags and the period that `forget` would erase. `nodes` of None means every tag."""
    fix_counts = count_fixes_by_node(fix_log, nodes, start_s, end_s)
    names = fix_log.get_tag_names()
    tags = format_names(sorted({names[node] for node in fix_counts}), _MAX_LISTED_TAGS)
    if nodes is None:
        tags = f"every tag ({tags or 'none'})"
    start = format_iso_time(start_s) if math.isfinite(start_s) else "the start of the log"
    end = format_iso_time(end_s) if math.isfinite(end_s) else "the end of the log"
    return f"{sum(fix_counts.values()):,} fixes of {tags}, from {start} to {end}, in {fix_log.path}"


@click.command()
@_selection_options
@click.option("--yes", is_flag=True, help="Erase without confirmation.")
@_log_option
@site_option
def forget(tag: str | None, start_s: float, end_s: float, yes: bool, log_path: Path | None, site_path: Path) -> None:
    """Erase the fixes and visits of a tag or a period."""
    if tag is None and start_s == -math.inf and end_s == math.inf:
        raise RadiofixError("say what to forget with --tag, --from or --to")
    _check_period(start_s, end_s)
    with FixLog(find_log(log_path, site_path)) as fix_log:
        nodes = find_nodes(fix_log, tag)
        if not yes:
            require_confirmation(f"Permanently erase {_describe_erasure(fix_log, nodes, start_s, end_s)}?")
        counts = erase(fix_log, nodes, start_s, end_s, datetime.now().timestamp())
        click.echo(f"{counts.fix_count:,} fixes and {counts.event_count:,} events are erased")


COMMANDS = (replay_command, history_command, forget)
