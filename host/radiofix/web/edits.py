"""The site editor's operations on a site document. Their error messages are written for the page."""

import io
import math
from typing import Any, Literal

import shapely
from PIL import Image, ImageOps
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from radiofix_codegen.model.anchor_ids import normalise_anchor_name
from radiofix_codegen.model.model_types import MAX_EXTENT_M
from radiofix_node.protocol.messages import MAX_ANCHOR

from ..errors import RadiofixError
from ..site import Site
from ..site.document import SiteDocument
from ..site.entries import Metres, Name
from ..site.operations import retire_entry
from ..site.site import PLAN_FORMATS
from ..site.site_file import check_new_room_name

MAX_IMAGE_PIXELS = 50_000_000  # 200 MB when decoded
_DEFAULT_AXES = {"x_axis": "right", "y_axis": "up"}


class Edit(BaseModel):
    """A request to change the site.

    `id` is its idempotency key, and `revision` identifies the file that the page showed. `text` is a name, or a length
    for "scale". `points` are in metres. `index` selects a zone or an anchor. `is_open` is the value for "set open".
    """

    id: str = Field(min_length=1, max_length=64)
    revision: str
    action: Literal["scale", "room", "anchor", "floor", "move", "set open", "remove room", "remove anchor"]
    floor: int
    text: str = Field("", max_length=200)
    points: list[tuple[Metres, Metres]] = Field([], max_length=200)
    index: int | None = Field(None, ge=0)
    is_open: bool = False

    @property
    def rounded_points(self) -> list[list[float]]:
        """`points`, rounded to centimetres."""
        return [[round(x, 2), round(y, 2)] for x, y in self.points]


def _parse_name(text: str) -> str:
    try:
        return TypeAdapter(Name).validate_python(text.strip())
    except ValidationError:
        raise RadiofixError("Type a name of 1 to 64 characters, with no control characters.") from None


def _parse_position(edit: Edit) -> dict[str, float]:
    if len(edit.points) != 1:
        raise RadiofixError("Tap where the anchor is.")
    return dict(zip("xy", edit.rounded_points[0], strict=True))


def _get_index(edit: Edit, entry_count: int) -> int:
    if edit.index is None or edit.index >= entry_count:
        raise RadiofixError(f"index is {edit.index}; it must be from 0 to {entry_count - 1}.")
    return edit.index


def _get_or_add_floor(document: SiteDocument, number: int) -> Any:
    if not any(floor.get("number", 0) == number for floor in document.get("floors", [])):
        document.append_entry("floors", {"number": number})
    return next(floor for floor in document["floors"] if floor.get("number", 0) == number)


def _round_scale(metres_per_pixel: float) -> float:
    return float(f"{metres_per_pixel:.5g}")


def _set_scale(site: Site, document: SiteDocument, edit: Edit) -> str:
    """Rescale the floor's plan image so that the distance between the two `edit.points` is `edit.text` metres."""
    floor = _get_or_add_floor(document, edit.floor)
    if "plan" not in floor:
        raise RadiofixError("Load an image of the floor first.")
    if len(edit.points) != 2 or not (drawn_length_m := math.dist(*edit.points)):
        raise RadiofixError("Tap two different points.")
    try:
        length_m = float(edit.text.strip().removesuffix("m").replace(",", "."))
    except ValueError:
        length_m = math.nan
    if not 0 < length_m <= MAX_EXTENT_M:
        raise RadiofixError(f"The length is {edit.text!r}; type metres above 0 and up to {MAX_EXTENT_M}, such as 4.5.")
    floor["metres_per_pixel"] = _round_scale(floor["metres_per_pixel"] * length_m / drawn_length_m)
    return f"set the scale of {site.get_floor_name(edit.floor)}"


def _add_room(_site: Site, document: SiteDocument, edit: Edit) -> str:
    name = _parse_name(edit.text)
    check_new_room_name(name)
    corners = edit.rounded_points
    if len(corners) < 3 or not shapely.Polygon(corners).is_valid:
        raise RadiofixError("The outline crosses itself or has no area. Press Room, and tap the corners in order.")
    document.append_entry("zones", {"name": name, "floor": edit.floor, "polygon": corners})
    return f"add {name}"


def _add_anchor(site: Site, document: SiteDocument, edit: Edit) -> str:
    """Append an anchor with the next unused number. Retired numbers are not reused."""
    name = _parse_name(edit.text)
    position = _parse_position(edit)
    if normalise_anchor_name(name) in site.anchor_names | set(map(normalise_anchor_name, site.tracked_names.values())):
        raise RadiofixError(f"The name {name!r} is in use. Type another.")
    used_numbers = [number for number in (*site.node_names, *site.retired) if number <= MAX_ANCHOR]
    if MAX_ANCHOR in used_numbers:
        raise RadiofixError(f"Anchor number {MAX_ANCHOR}, the highest, is in use. Add this anchor in site.toml.")
    number = {"number": max(used_numbers) + 1} if used_numbers else {}  # third-party anchors have no numbers
    document.append_entry("anchors", {"name": name} | number | position | {"floor": edit.floor})
    return f"add {name}"


def _move_anchor(_site: Site, document: SiteDocument, edit: Edit) -> str:
    anchor = next((anchor for anchor in document["anchors"] if anchor["name"] == edit.text), None)
    if anchor is None:
        raise RadiofixError(f"There is no anchor named {edit.text!r}.")
    anchor.update(_parse_position(edit))
    return f"move {edit.text}"


def _set_open(site: Site, document: SiteDocument, edit: Edit) -> str:
    index = _get_index(edit, len(site.zones))
    if edit.is_open:
        document["zones"][index]["open"] = True
    else:
        document["zones"][index].pop("open", None)
    return f"mark {site.zones[index].name} as {'open' if edit.is_open else 'walled'}"


def _remove_room(site: Site, document: SiteDocument, edit: Edit) -> str:
    index = _get_index(edit, len(site.zones))
    document.remove_entry("zones", index)
    return f"remove {site.zones[index].name}"


def _remove_anchor(site: Site, document: SiteDocument, edit: Edit) -> str:
    index = _get_index(edit, len(site.anchors))
    if len(site.anchors) == 1:
        raise RadiofixError("A site needs at least one anchor. Add another before you remove this one.")
    retire_entry(document, "anchors", index)
    return f"remove {site.anchors[index].name}"


_HANDLERS = {
    "scale": _set_scale,
    "room": _add_room,
    "anchor": _add_anchor,
    "move": _move_anchor,
    "set open": _set_open,
    "remove room": _remove_room,
    "remove anchor": _remove_anchor,
}


def apply_edit(site: Site, document: SiteDocument, edit: Edit) -> tuple[str, int]:
    """Apply `edit` to `document`, the file of `site`. Return its description and the floor that it changed.

    Raises RadiofixError if the edit is invalid.
    """
    if edit.action == "floor":
        name = _parse_name(edit.text)
        number = site.floor_numbers[-1] + 1
        document.append_entry("floors", {"number": number, "name": name})
        return f"add {name}", number
    if edit.floor not in site.floor_numbers:
        raise RadiofixError(f"floor is {edit.floor}; the site has {', '.join(map(str, site.floor_numbers))}.")
    return _HANDLERS[edit.action](site, document, edit), edit.floor


def inspect_image(data: bytes) -> tuple[str, tuple[int, int]]:
    """Return an image's file extension, and its width and height in pixels as a browser shows it.

    Raises RadiofixError if `data` is not a supported image, or is too large.
    """
    try:
        with Image.open(io.BytesIO(data), formats=PLAN_FORMATS) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise RadiofixError(f"The image has more than the limit of {MAX_IMAGE_PIXELS:,} pixels.")
            return str(image.format).lower(), ImageOps.exif_transpose(image).size
    except OSError, Image.DecompressionBombError:
        raise RadiofixError("The file is not a PNG, JPEG, WebP or GIF image.") from None


def set_plan_image(
    site: Site, document: SiteDocument, floor_number: int, file_name: str, size_px: tuple[int, int]
) -> tuple[str, int]:
    """Make `file_name` a floor's image, scaled to the site's width. Return a description and `floor_number`."""
    width_px, height_px = size_px
    floor = _get_or_add_floor(document, floor_number)
    scale = _round_scale(site.extent_m / width_px)
    floor.update({"plan": file_name, "metres_per_pixel": scale, "origin_px": [0, height_px]})
    floor.update({key: direction for key, direction in _DEFAULT_AXES.items() if key in floor})
    return f"set the image of {site.get_floor_name(floor_number)}", floor_number
