"""Shared plotting code: the style, site maps, error distributions and saving."""

import io
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
import shapely
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter
from matplotlib.transforms import Affine2D
from scipy.linalg import block_diag

from radiofix_codegen.model.model_types import AnchorPosition, Array, Obstacle, Room

from ..errors import RadiofixError
from ..io.files import check_output_path, write_atomically
from ..site import Site

BLUE = "#2563eb"
ORANGE = "#ea580c"
GREY = "#94a3b8"
BLACK = "#0f172a"
DEFAULT_DPI = 110
_COLOURS = (
    BLUE,
    ORANGE,
    GREY,
    "#059669",
    "#c026d3",
    "#0891b2",
    "#ca8a04",
    "#e11d48",
    BLACK,
    "#65a30d",
    "#7c3aed",
    "#92400e",
)
_MAX_LABEL_COUNT = 30  # more would hide the map
_LINE_STYLES = ("-", "--", ":", "-.")
_FILTER_MARKERS = {"none": "o", "kalman": "s", "adaptive": "^", "ukf": "D"}
_COST_AXIS_LABELS = {"instructions_per_fix": "instructions per fix (emulated)", "ram_bytes": "RAM (bytes)"}
_MAX_INNER_LEGEND_COUNT = 6  # a longer legend goes beside the axes
_MAX_FILE_BYTES = 50_000_000
_SIGNATURE = "radiofix"
_SIGNATURE_FIELDS = {"png": "Software", "pdf": "Creator", "svg": "Creator"}  # metadata field, by image format
matplotlib.rcParams.update(
    {
        "text.parse_math": False,  # a name with dollar signs stays text
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlelocation": "left",
        "axes.titlesize": 11,
        "legend.frameon": False,
        "font.size": 9,
    }
)


def create_figure(rows: int = 1, columns: int = 1, size_in: tuple[float, float] = (6, 4.2)) -> tuple[Figure, list[Any]]:
    """Return a figure and its axes in row order. `size_in` is the width and height of one panel, in inches."""
    figure = Figure((columns * size_in[0], rows * size_in[1]), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def encode_figure(figure: Figure, image_format: str = "png", dpi: int = DEFAULT_DPI) -> bytes:
    """Return `figure` encoded as `image_format` (png, pdf or svg), with radiofix named in its metadata."""
    data = io.BytesIO()
    figure.savefig(data, format=image_format, dpi=dpi, metadata={_SIGNATURE_FIELDS[image_format]: _SIGNATURE})
    return data.getvalue()


def _get_image_format(path: Path) -> str:
    if (image_format := path.suffix.lower()[1:]) not in _SIGNATURE_FIELDS:
        raise RadiofixError(f"{path}: an image's file name must end in .{', .'.join(_SIGNATURE_FIELDS)}")
    return image_format


def check_figure_output(path: Path) -> None:
    """Raise RadiofixError if `path` has no image suffix, or is a file that radiofix did not draw, such as a plan."""
    signatures = {
        "png": f"Software\0{_SIGNATURE}",
        "pdf": f"/Creator ({_SIGNATURE})",
        "svg": f"<dc:title>{_SIGNATURE}<",
    }
    check_output_path(
        path, signatures[_get_image_format(path)].encode(), "an image that radiofix drew", _MAX_FILE_BYTES
    )


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` in the format of the suffix of `path`. Raises RadiofixError as `check_figure_output` does."""
    check_figure_output(path)
    write_atomically(path, encode_figure(figure, _get_image_format(path)))


def draw_error_distribution(errors_m: dict[str, Array], size_in: tuple[float, float] = (8, 4.8)) -> Figure:
    """Plot the cumulative distribution of each named array. Names that agree up to a comma share a colour."""
    figure, (axes,) = create_figure(size_in=size_in)
    fractions = np.linspace(0, 1, 201)
    groups = [name.split(",")[0] for name in errors_m]
    distinct_groups = list(dict.fromkeys(groups))
    for index, (name, values_m) in enumerate(errors_m.items()):
        colour = _COLOURS[distinct_groups.index(groups[index]) % len(_COLOURS)]
        line_style = _LINE_STYLES[groups[:index].count(groups[index]) % len(_LINE_STYLES)]
        axes.plot(np.nanquantile(values_m, fractions), 100 * fractions, label=name, color=colour, linestyle=line_style)
    max_error_m = np.median([np.nanquantile(values_m, 0.99) for values_m in errors_m.values()]) + 0.01
    axes.set(xlim=(0, max_error_m), ylim=(0, 100), xlabel="error (m)", ylabel="fixes within it (%)")
    axes.grid(alpha=0.3)
    if len(errors_m) > _MAX_INNER_LEGEND_COUNT:
        figure.legend(loc="outside right upper", fontsize=8)
    else:
        axes.legend(loc="lower right")
    return figure


def draw_error_against_cost(results: pd.DataFrame, board_name: str) -> Figure:
    """Plot the mean error of each row of `compare`, with its confidence interval, against instructions and RAM.

    Rows without a cost run only on the host, and share a third panel.
    """
    is_on_host = results.ram_bytes.isna()
    figure = Figure((11, 4.6), layout="constrained")
    width_ratios = [3, 3, 1] if is_on_host.any() else [3, 3]
    panels = figure.subplots(1, len(width_ratios), sharey=True, width_ratios=width_ratios)
    colours = dict(zip(results.method.unique(), itertools.cycle(_COLOURS), strict=False))
    for row, host_index in zip(results.to_dict("records"), is_on_host.cumsum(), strict=True):
        points = [(panels[index], row[column]) for index, column in enumerate(_COST_AXIS_LABELS)]
        for axes, x in [(panels[-1], host_index)] if pd.isna(row["ram_bytes"]) else points:
            axes.vlines(x, row["mean_low_m"], row["mean_high_m"], colours[row["method"]], linewidth=1, alpha=0.5)
            axes.plot(x, row["mean_m"], _FILTER_MARKERS[row["filter"]], color=colours[row["method"]])
    for axes, label in zip(panels, _COST_AXIS_LABELS.values(), strict=False):
        axes.set(xscale="log", xlabel=label)
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=EngFormatter(sep=""))
        axes.xaxis.set_minor_formatter(NullFormatter())
    for axes in panels:
        axes.grid(alpha=0.3)
    if is_on_host.any():
        panels[-1].set(xticks=[], xlabel="host only", xlim=(0, is_on_host.sum() + 1))
    panels[0].set(ylabel="mean error (m), with its 95% interval", title=f"Error against cost on {board_name}")
    handles = [Line2D([], [], color=colour, linewidth=5) for colour in colours.values()]
    filters = results["filter"].unique()
    handles += [Line2D([], [], color=BLACK, marker=_FILTER_MARKERS[name], linestyle="") for name in filters]
    figure.legend(handles, [*colours, *(f"filter {name}" for name in filters)], loc="outside right upper")
    return figure


def configure_map_axes(axes: Axes) -> None:
    """Give `axes` equal scales, labelled in metres."""
    axes.set(aspect="equal", xlabel="x (m)", ylabel="y (m)")


def draw_layout(
    axes: Axes, rooms: Sequence[Room], obstacles: Sequence[Obstacle], anchors: Sequence[AnchorPosition], floor: int
) -> None:
    """Draw the rooms, walls, racks and anchors of one floor. An open zone has a dashed outline."""
    configure_map_axes(axes)
    floor_obstacles = [obstacle for obstacle in obstacles if obstacle.floor == floor]
    if racks := [obstacle.points_m for obstacle in floor_obstacles if obstacle.is_rack]:
        axes.add_collection(PolyCollection(racks, facecolors=GREY, alpha=0.6, zorder=1.5))  # above a heat map
    if walls := [obstacle.points_m for obstacle in floor_obstacles if not obstacle.is_rack]:
        axes.add_collection(LineCollection(walls, colors=BLACK, linewidths=2))
    for room in rooms:
        if room.floor == floor and room.corners_m:
            polygon = shapely.Polygon(room.corners_m)
            axes.plot(*polygon.exterior.xy, color=GREY, linewidth=1, linestyle="--" if room.is_open else "-")
            axes.annotate(room.name, polygon.representative_point().coords[0], color="#64748b", ha="center")
    floor_anchors = [anchor for anchor in anchors if anchor.floor in (None, floor)]
    is_labelled = len(floor_anchors) <= _MAX_LABEL_COUNT
    for anchor in floor_anchors:
        axes.plot(anchor.x_m, anchor.y_m, "^", color=BLACK, markersize=6 if is_labelled else 3)
        if is_labelled:
            axes.annotate(anchor.name, (anchor.x_m, anchor.y_m), (5, 3), textcoords="offset points")


def draw_site(axes: Axes, site: Site, floor: int) -> None:
    """Draw the layout of one floor, with its gateways circled, over its floor plan if it has one with a scale."""
    anchors = [AnchorPosition(anchor.name, anchor.x, anchor.y, anchor.floor) for anchor in site.positioned_anchors]
    draw_layout(axes, site.rooms, site.structure.obstacles, anchors, floor)
    for gateway in site.gateways:
        if gateway.floor == floor:
            axes.plot(gateway.x, gateway.y, "o", color=BLACK, fillstyle="none", markersize=12)
    for entry in site.floors:
        if entry.number != floor or not entry.plan or not entry.metres_per_pixel:
            continue
        # Pixels count right and down from the top left.
        scaling = Affine2D().translate(*-np.array(entry.origin_px)).scale(entry.metres_per_pixel)
        transform = Affine2D(block_diag(entry.axes, 1) @ scaling.get_matrix()) + axes.transData
        image = site.load_plan_image(entry)
        limits = {"xlim": axes.get_xlim(), "ylim": axes.get_ylim()}
        extent_px = 0, image.width, image.height, 0
        axes.imshow(image.convert("RGBA"), extent=extent_px, transform=transform, alpha=0.5, zorder=0)
        axes.set(**limits)


def draw_trajectories(axes: Axes, true_m: Array, estimated_m: Array) -> None:
    """Draw a true and an estimated trajectory. The first two columns of each array are x and y."""
    axes.plot(*true_m.T[:2], color=BLACK, linewidth=1.5, label="true")
    axes.plot(*estimated_m.T[:2], ".-", color=BLUE, linewidth=0.8, markersize=4, label="estimated")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)
