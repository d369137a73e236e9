"""The `plan` command, which forecasts a layout's error and network load, and suggests another layout."""

import logging
from pathlib import Path

import click

from radiofix_node.protocol.messages import MAX_ANCHOR

from ..errors import RadiofixError
from .options import PATH, json_option, site_option
from .output import print_metrics, print_table
lazy from ..evaluation.plots import check_figure_output
lazy from ..simulator import planner
lazy from ..simulator.anchor_placement import suggest_layout
lazy from ..simulator.network_forecast import NetworkForecast, NetworkReport, compute_fix_rate_per_s, has_network
lazy from ..site import Site, load_site
lazy from ..site.exchange.layout_file import export_layout

log = logging.getLogger(__name__)
_MAX_TAG_COUNT = 65_000  # node numbers have 16 bits


def _summarise_network(report: NetworkReport, prefix: str = "") -> dict[str, object]:
    metrics = {
        "gateway_count": len(report.gateways),
        "gateways": report.gateways,
        "max_hops": report.max_hop_count,
        "channel_utilization": round(report.channel_utilization, 3),
        "gateway_fixes_per_s": round(report.gateway_fixes_per_s, 1),
        "problems": report.describe_problems(),
    }
    return {prefix + name: value for name, value in metrics.items()}


def _check_network(site: Site, fix_rate_per_s: float) -> NetworkReport:
    """Return the network with the site's gateways, or with suggested ones if it marks none, and log its problems."""
    forecast = NetworkForecast(site, fix_rate_per_s)
    suggested = forecast.suggest_gateways(len(site.gateways))
    report = forecast.evaluate_gateways([anchor.name for anchor in site.gateways]) if site.gateways else suggested
    for problem in report.describe_problems():
        log.warning("As placed, %s", problem)
    if not site.gateways:
        log.info("No anchor has `gateway = true`, so the forecast assumes: %s", ", ".join(suggested.gateways))
    elif len(suggested.describe_problems()) < len(report.describe_problems()):
        log.info("These would be better gateways: %s", ", ".join(suggested.gateways))
    return report


def _assign_gateways(site: Site, fix_rate_per_s: float, min_count: int) -> tuple[Site, NetworkReport]:
    """Return the suggested layout `site` with at least `min_count` gateways, and its network. Log its problems."""
    report = NetworkForecast(site, fix_rate_per_s).suggest_gateways(min_count)
    for problem in report.describe_problems():
        log.warning("As suggested, %s", problem)
    anchors = [anchor.model_copy(update={"gateway": anchor.name in report.gateways}) for anchor in site.anchors]
    return site.model_copy(update={"anchors": anchors}), report


@click.command()
@click.argument("site_argument", metavar="[SITE]", type=PATH, required=False)
@click.option(
    "--anchors",
    "anchor_count",
    type=click.IntRange(3, MAX_ANCHOR),
    help="Also suggest a layout with this many anchors.",
)
@click.option(
    "--tags",
    "tag_count",
    type=click.IntRange(0, _MAX_TAG_COUNT),
    help="Check the capacity for this many tags.  [default: the site's]",
)
@click.option(
    "--save", "layout_path", type=PATH, help="With --anchors: a new .csv or .geojson for the suggested layout."
)
@click.option("-o", "--output", type=PATH, default="radiofix-plan.png", show_default=True, help="The plot to write.")
@json_option
@site_option
def plan(
    site_argument: Path | None,
    site_path: Path,
    anchor_count: int | None,
    tag_count: int | None,
    layout_path: Path | None,
    output: Path,
    as_json: bool,
) -> None:
    """Forecast the positioning error, routes and channel load of the anchor layout."""
    check_figure_output(output)
    if layout_path and not anchor_count:
        raise RadiofixError("--save needs --anchors; `radiofix layout export` writes the current layout")
    if layout_path and layout_path.exists():
        raise RadiofixError(f"{layout_path} exists already; give --save another name")
    site = load_site(site_argument or site_path)
    fix_rate_per_s = compute_fix_rate_per_s(site, tag_count)
    forecast = planner.ErrorForecast(site)
    errors_m = forecast.predict_errors_m(site)
    layouts = {"As placed": (site, errors_m)}
    metrics: dict[str, object] = {"basis": "modelled, for one scan", "picture": str(output)}
    metrics["expected_error_m"] = round(float(errors_m.mean()), 3)
    if has_network(site):
        metrics["fixes_per_s"] = round(fix_rate_per_s, 1)
        metrics |= _summarise_network(_check_network(site, fix_rate_per_s))
    suggested_rows = []
    if anchor_count:
        suggested = suggest_layout(site, anchor_count)
        suggested_errors_m = forecast.predict_errors_m(suggested)
        metrics["suggested_error_m"] = round(float(suggested_errors_m.mean()), 3)
        if has_network(suggested):
            suggested, report = _assign_gateways(suggested, fix_rate_per_s, len(site.gateways))
            metrics |= _summarise_network(report, "suggested_")
        layouts["Suggested"] = (suggested, suggested_errors_m)
        columns = {"name", "x", "y", "floor", "gateway"}
        suggested_rows = [anchor.model_dump(include=columns) for anchor in suggested.anchors[:anchor_count]]
        if layout_path:
            export_layout(suggested, layout_path, ["anchor"], None)
            log.info("`radiofix layout import --replace %s` puts these anchors into %s", layout_path, site.path)
    planner.plot_layouts(forecast, layouts, output)
    print_metrics(metrics | {"suggested": suggested_rows}, as_json)
    if suggested_rows and not as_json and not layout_path:
        print_table(suggested_rows)
