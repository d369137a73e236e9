"""Validates a user's filter settings and applies them to a model."""

from dataclasses import replace

from radiofix_codegen.model.model_types import Model
from radiofix_codegen.model.validation import FILTER_KINDS, MAX_SPEED_M_S, MIN_SPEED_M_S

from ..errors import RadiofixError


def check_filter_kind(kind: str) -> None:
    """Raise RadiofixError unless `kind` names a filter."""
    if kind not in FILTER_KINDS:
        raise RadiofixError(f"no filter is named {kind!r}; choose from {', '.join(FILTER_KINDS)}")


def replace_filter(model: Model, kind: str | None, speed_m_s: float | None = None) -> Model:
    """Return the model with another filter or speed. None keeps the model's setting.

    Raises RadiofixError for an unknown filter, a speed out of range, or a speed for a filter that takes none.
    """
    kind = kind or model.filter.kind
    check_filter_kind(kind)
    if speed_m_s is None:
        speed_m_s = model.filter.speed_m_s
    elif kind not in ("kalman", "ukf"):
        raise RadiofixError(f"only the filters kalman and ukf take a speed, and this one is {kind}")
    elif not (isinstance(speed_m_s, int | float) and MIN_SPEED_M_S <= speed_m_s <= MAX_SPEED_M_S):
        raise RadiofixError(f"the speed must be from {MIN_SPEED_M_S:g} to {MAX_SPEED_M_S:g} m/s, not {speed_m_s!r:.40}")
    return replace(model, filter=replace(model.filter, kind=kind, speed_m_s=speed_m_s))
