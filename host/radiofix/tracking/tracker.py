"""The library's `Tracker`, which runs the firmware's tracker on the host, a scan at a time."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pandas as pd

from radiofix_codegen.generate import can_run_on_node, generate_program
from radiofix_codegen.model.anchor_ids import normalise_anchor_name
from radiofix_codegen.model.model_types import RSSI_DBM_BY_CODE, Model
from radiofix_codegen.odometry import generate_odometry_program, supports_odometry
from radiofix_codegen.runners.batch import USAGE_COLUMN
from radiofix_codegen.runners.cpython import load_kernel
from radiofix_node import tracker
from radiofix_node.positioning import kernel_runner, odometry
from radiofix_node.positioning.model_table import Table
from radiofix_node.tracker import Fix as Fix

from ..errors import RadiofixError
from ..io.model_file import resolve_model
from ..io.scans import MAX_TIME_S
from ..site.floor_plan import encode_rooms_for_node
from . import float_estimators
from .float_odometry import FloatOdometryTracker, OdometryInput
from .float_tracker import FloatTracker


class _CompiledModel:
    """The program and the lookup tables that all trackers of one model share."""

    def __init__(self, model: Model) -> None:
        self.model = model  # keeps id(model), the cache key, from being reused
        self.rooms = encode_rooms_for_node(model.rooms)
        self.program = generate_program(model) if can_run_on_node(model) else None
        self._anchor_indices = {name: index for index, name in enumerate(model.anchors)}

    @cached_property
    def odometry_source(self) -> str:
        """The source of the odometry kernel, which is generated when a tracker is first given odometry."""
        return generate_odometry_program(self.model).odometry_source

    def find_index(self, anchor: object) -> int:
        """Return the index in the model of an anchor, given by name or by address in bytes, or -1."""
        name = anchor.hex() if isinstance(anchor, bytes) else str(anchor)
        return self._anchor_indices.get(normalise_anchor_name(name), -1)


_compiled_models: WeakValueDictionary[int, _CompiledModel] = WeakValueDictionary()


class _FloatKernel:
    """The interfaces of the firmware's Kernel and Odometry, in floating point, for a host-only method."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._tracker = FloatOdometryTracker(FloatTracker(model))
        self._motion = OdometryInput(odometry.NO_INPUT, 0, 0)
        self._output: tuple[int, ...] = ()
        self._scan_dbm = np.full(len(model.anchors), np.nan)
        self.state = [0] * kernel_runner.FIX_WORDS

    def add_reading(self, anchor_index: int, rssi_code: int) -> None:
        self._scan_dbm[anchor_index] = RSSI_DBM_BY_CODE[rssi_code]

    def compute_fix(self, elapsed_ms: int) -> int:
        model = self._model
        estimates = float_estimators.estimate_positions(model.estimator, self._scan_dbm[None], model.bounds_m)
        fused = self._tracker.compute_fix(self._scan_dbm, elapsed_ms / 1000, estimates, 0, self._motion)
        words = np.rint(fused.to_words()).astype(int).tolist()
        self.state = words[: kernel_runner.FIX_WORDS]
        self._output = tuple(words[USAGE_COLUMN:])
        self._scan_dbm[:] = np.nan
        return fused.fix.status

    def set_input(self, kind: int, x_mm: int, y_mm: int) -> None:
        self._motion = OdometryInput(kind, x_mm, y_mm)

    def get_output(self) -> tuple[int, ...]:
        return self._output


def _to_builtin(value: Any) -> Any:
    """Convert a numpy or pandas scalar to the int, float or None that the firmware's tracker takes."""
    if value is pd.NA:
        return None
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


class Tracker:
    """Tracks one tag or device, with the same fixes as `locate`. Raises RadiofixError for the filter `ukf`."""

    def __init__(self, model: Model | str | Path) -> None:
        self.model = resolve_model(model)
        if self.model.filter.kind == "ukf":
            raise RadiofixError("the filter ukf works on whole runs; use locate, or a model with another filter")
        self._compiled = _compiled_models.get(id(self.model)) or _CompiledModel(self.model)
        _compiled_models[id(self.model)] = self._compiled
        self.kernel: Any  # the firmware's Kernel, or a _FloatKernel
        if program := self._compiled.program:
            self.kernel = kernel_runner.Kernel(Table(program.table), load_kernel(program.source))
        else:
            self.kernel = _FloatKernel(self.model)
        zone_state = tracker.ZoneState(self._compiled.rooms)
        self._tracker = tracker.ScanTracker(self.kernel, zone_state, self._compiled.find_index, self._attach_odometry)
        self.reset()

    def _attach_odometry(self) -> Any:
        """Return the firmware's odometry runner, its floating-point equivalent, or None if the model takes none."""
        if not supports_odometry(self.model):
            return None
        if not self._compiled.program:
            return self.kernel
        return odometry.Odometry(self.kernel, load_kernel(self._compiled.odometry_source))

    def __repr__(self) -> str:
        return f"<radiofix.Tracker of {self.model!r}>"

    def reset(self) -> None:
        """Reset the filter, so that the next scan starts a new track."""
        self._first_s: float | None = None
        self._last_ms = 0

    def update(
        self,
        readings: Mapping[str, float | None],
        t: float | None = None,
        displacement: Sequence[float] | None = None,
        distance: float | None = None,
    ) -> Fix:
        """Return the fix for one scan.

        `readings` has the RSSI in dBm by anchor; None, NaN and pd.NA are non-detections. `t` is the scan's time in
        seconds, or None for an unfiltered fix. `displacement` is (dx, dy) in metres since the previous scan, in the
        odometry's own frame, and `distance` is the length alone; None is unknown. Raises RadiofixError for an invalid
        argument, and the state is then unchanged.
        """
        time_s = _to_builtin(t)
        if time_s is not None and not (isinstance(time_s, int | float) and abs(time_s) <= MAX_TIME_S):
            raise RadiofixError(f"t is {t!r:.40}; expected seconds from {-MAX_TIME_S:g} to {MAX_TIME_S:g}, or None")
        if time_s is None or self._first_s is None or self.model.filter.kind == "none":
            first_s = time_s
            time_ms = 0
            elapsed_ms = None
        else:  # rounded from the first scan's time, so that rounding errors do not accumulate
            first_s = self._first_s
            time_ms = round((time_s - first_s) * 1000)
            elapsed_ms = time_ms - self._last_ms
        builtin_readings: Any = readings
        if hasattr(readings, "items"):
            builtin_readings = {anchor: _to_builtin(rssi_dbm) for anchor, rssi_dbm in readings.items()}
        builtin_displacement: Any = displacement
        if isinstance(displacement, tuple | list) or np.ndim(builtin_displacement) == 1:
            builtin_displacement = [_to_builtin(length_m) for length_m in builtin_displacement]
        try:
            fix = self._tracker.update(builtin_readings, elapsed_ms, builtin_displacement, _to_builtin(distance))
        except ValueError as error:
            raise RadiofixError(str(error)) from error
        self._first_s = first_s
        self._last_ms = time_ms
        fix.t = time_s
        return fix
