"""The anchor positions that learning estimated, which are stored beside site.toml until the user accepts them."""

import math
from pathlib import Path

from pydantic import Field, TypeAdapter, ValidationError

from radiofix_codegen.model.anchor_ids import normalise_anchor_name

from ..io.files import write_atomically
from .entries import Anchor, Entry, Metres
from .site import Site

ESTIMATES_FILE = "anchor-estimates.json"
_SAME_POSITION_M = 0.02  # positions are rounded to centimetres


class AnchorEstimate(Entry):
    """An anchor's estimated x and y. The true position is within `radius_m` about three times in four.

    `given_m` is the position that the estimate corrects, or None if the anchor had none.
    """

    name: str
    position_m: tuple[Metres, Metres]
    radius_m: float = Field(ge=0)
    given_m: tuple[Metres, Metres] | None = None

    def __str__(self) -> str:
        x_m, y_m = self.position_m
        text = f"{self.name} is estimated at x = {x_m:.1f}, y = {y_m:.1f}, within {self.radius_m:.1f} m"
        if self.given_m:
            return f"{text}; that is {math.dist(self.position_m, self.given_m):.1f} m from its given position"
        return text

    def is_pending_for(self, anchor: Anchor) -> bool:
        """Return whether `anchor` still has the position, or the lack of one, from which this was estimated."""
        if self.given_m:
            return math.dist(self.given_m, (anchor.x, anchor.y)) < _SAME_POSITION_M
        return not anchor.has_position


_ESTIMATES = TypeAdapter(list[AnchorEstimate])


def _read_estimates(directory: Path) -> list[AnchorEstimate]:
    """Return the stored estimates, or none if the file is missing or invalid: `learn` can make them again."""
    try:
        return _ESTIMATES.validate_json((directory / ESTIMATES_FILE).read_bytes())
    except FileNotFoundError, ValidationError:
        return []


def save_anchor_estimates(site: Site, anchor_names: tuple[str, ...], estimates: tuple[AnchorEstimate, ...]) -> None:
    """Replace the stored estimates of the anchors `anchor_names` with `estimates`. Raises OSError."""
    stored = _read_estimates(site.directory)
    updated = [*(estimate for estimate in stored if estimate.name not in anchor_names), *estimates]
    if updated != stored:
        write_atomically(site.directory / ESTIMATES_FILE, _ESTIMATES.dump_json(updated, indent=2))


def load_pending_estimates(site: Site) -> dict[str, AnchorEstimate]:
    """Return, by the name in site.toml, the estimate of each anchor that the user has not positioned since."""
    estimates = {estimate.name: estimate for estimate in _read_estimates(site.directory)}
    pairs = ((anchor, estimates.get(normalise_anchor_name(anchor.name))) for anchor in site.anchors)
    return {anchor.name: estimate for anchor, estimate in pairs if estimate and estimate.is_pending_for(anchor)}
