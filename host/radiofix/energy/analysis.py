"""Integrates a current capture over its timestamps, and splits the result by the phases that the tag marked."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from radiofix_codegen.model.model_types import Array
from radiofix_node.protocol import phases

from ..errors import RadiofixError
from .captures import Samples, open_capture
from .profile import PIN_CODES
lazy from ..evaluation import plots

DEFAULT_VOLTS = 3.3
_MIN_RESOLVED_STEPS = 10  # the meters' offset error is of this order, in ADC steps
_GAP_PERIODS = 1.6  # a longer step between two samples, in sample periods, means that samples were lost
_CLIPPING_FRACTION = 0.9999  # of the meter's range; allows for rounding in the file
_PLOT_BLOCK_COUNT = 1000  # per chunk of samples
_PIN_CODE_COUNT = 8  # three phase pins
_RADIO_CODE = phases.CODES[phases.RADIO]
_SLEEP_CODE = phases.CODES[phases.SLEEP]


class CaptureAnalysis:
    """Reads the capture at `path` in chunks, and accumulates its integrals by phase.

    `volts` overrides the capture's supply voltage. Raises RadiofixError if the timestamps decrease or span no time.
    """

    def __init__(self, path: Path, volts: float | None) -> None:
        capture = open_capture(path)
        self.path = path
        self.metadata = capture.metadata
        self._volts_override = volts
        self.sums = np.zeros((3, _PIN_CODE_COUNT))  # rows: time (s), charge (C), energy (J); columns: pin codes
        self.sums_at_fix_starts: list[Array] = []  # at the start of the first and of the latest radio phase
        self.sample_count = self.fix_count = self.lost_count = self.clipped_count = 0
        self.has_volts = False
        self.sleep_medians_a: list[float] = []  # one per chunk
        self.envelope: list[Array] = []  # per chunk, (block, 3): time, minimum current and maximum current
        self.example_fix: Samples | None = None
        self._previous_sample: list[Array] = [np.zeros(0), np.zeros(0), np.zeros(0), np.zeros(0, int)]
        for samples in capture:
            self._add_samples(samples)
        if self.sample_count < 2 or not self.sums[0].sum() > 0:
            raise RadiofixError(f"{path}: the capture needs two or more samples at different times")

    def _add_samples(self, chunk: Samples) -> None:
        self.has_volts = chunk.volts is not None and not self._volts_override
        volts = chunk.volts if self.has_volts else self._volts_override or self.metadata.volts or DEFAULT_VOLTS
        columns = chunk.time_s, chunk.current_a, chunk.current_a * volts, chunk.pins
        time_s, current_a, power_w, pins = map(np.concatenate, zip(self._previous_sample, columns, strict=True))
        pins = pd.Series(pins).where(pins >= 0).ffill().fillna(_SLEEP_CODE).to_numpy(int)
        self._previous_sample = [column[-1:] for column in (time_s, current_a, power_w, pins)]
        self.sample_count += len(chunk.time_s)
        steps_s = np.diff(time_s)
        if (steps_s < 0).any():
            raise RadiofixError(f"{self.path}: the timestamps decrease after {time_s[np.argmax(steps_s < 0)]:g} s")
        if not steps_s.any():
            return
        periods = steps_s / np.median(steps_s[steps_s > 0])
        self.lost_count += int(np.rint(periods[periods > _GAP_PERIODS] - 1).sum())
        clipping_a = _CLIPPING_FRACTION * (self.metadata.limit_a or np.inf)
        self.clipped_count += int((np.abs(chunk.current_a) >= clipping_a).sum())

        def integrate_until(end_index: int) -> Array:
            """Apply the trapezoidal rule, and assign each half of a step to the phase of its own sample."""
            spans_s = np.convolve(steps_s[:end_index], [0.5, 0.5])
            rows = slice(end_index + 1)
            terms = spans_s, spans_s * current_a[rows], spans_s * power_w[rows]
            return np.asarray(self.sums + [np.bincount(pins[rows], weights, _PIN_CODE_COUNT) for weights in terms])

        start_indices = (np.flatnonzero((pins[1:] == _RADIO_CODE) & (pins[:-1] != _RADIO_CODE)) + 1).tolist()
        if start_indices:
            first_sums = self.sums_at_fix_starts[0] if self.sums_at_fix_starts else integrate_until(start_indices[0])
            self.sums_at_fix_starts = [first_sums, integrate_until(start_indices[-1])]
            self.fix_count += len(start_indices)
            self._store_example_fix(Samples(time_s, current_a, None, pins), start_indices[len(start_indices) // 2])
        if (pins == _SLEEP_CODE).any():
            self.sleep_medians_a.append(float(np.median(current_a[pins == _SLEEP_CODE])))
        self.sums = integrate_until(len(steps_s))
        edges = np.unique(np.linspace(0, len(time_s) - 1, _PLOT_BLOCK_COUNT).astype(int))
        self.envelope.append(
            np.c_[time_s[edges], np.minimum.reduceat(current_a, edges), np.maximum.reduceat(current_a, edges)]
        )

    def _store_example_fix(self, samples: Samples, start_index: int) -> None:
        """Store the fix at `start_index`, with margins, for the plot, unless one is stored already."""
        length = int(np.argmax(samples.pins[start_index:] == _SLEEP_CODE))
        if length and not self.example_fix:
            rows = slice(max(start_index - length // 4 - 2, 0), start_index + length + length // 8 + 2)
            self.example_fix = Samples(samples.time_s[rows], samples.current_a[rows], None, samples.pins[rows])

    def _list_quality_notes(self) -> list[str]:
        notes = []
        if not (self._volts_override or self.has_volts or self.metadata.volts):
            notes.append(f"Energy assumes {DEFAULT_VOLTS} V; give the real supply with --volts.")
        if self.lost_count:
            notes.append(f"{self.lost_count:,} samples are missing; each gap is interpolated linearly.")
        if self.clipped_count:
            notes.append(f"{self.clipped_count:,} samples exceed the meter's range; use a smaller shunt.")
        return notes

    def _compute_fix_metrics(self, has_sleep_current: bool) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """Return the awake totals of a mean fix, and a row for each of its phases."""
        fix_sums = self.sums
        if self.fix_count > 1:  # from the first start to the last, which excludes partly captured fixes
            first_sums, last_sums = self.sums_at_fix_starts
            fix_sums = (last_sums - first_sums) / (self.fix_count - 1)
        rows = []
        for name, code in PIN_CODES.items():
            time_s, charge_c, energy_j = fix_sums[:, code].tolist()
            if code == phases.APP_CODE and not time_s:
                continue
            row: dict[str, Any] = {"phase": name, "time_s": time_s, "charge_c": charge_c, "energy_j": energy_j}
            if code == _SLEEP_CODE and not has_sleep_current:
                row.update(charge_c=None, energy_j=None)
            rows.append(row)
        time_s, charge_c, energy_j = (fix_sums.sum(axis=1) - fix_sums[:, _SLEEP_CODE]).tolist()
        return {"awake_per_fix_s": time_s, "charge_per_fix_c": charge_c, "energy_per_fix_j": energy_j}, rows

    def compute_metrics(self) -> dict[str, Any]:
        """Return the totals and the per-fix costs in SI units, as `radiofix energy analyze --json` prints them."""
        duration_s, charge_c, energy_j = self.sums.sum(axis=1).tolist()
        metrics: dict[str, Any] = {
            "basis": "simulated" if self.metadata.simulated else "measured",
            "samples": self.sample_count,
            "lost_samples": self.lost_count,
            "duration_s": duration_s,
            "charge_c": charge_c,
            "energy_j": energy_j,
            "mean_current_a": charge_c / duration_s,
            "fixes": self.fix_count,
        }
        notes = self._list_quality_notes()
        min_resolved_a = _MIN_RESOLVED_STEPS * self.metadata.step_a
        sleep_a = float(np.median(self.sleep_medians_a)) if self.sleep_medians_a else None
        if min_resolved_a and sleep_a is not None and sleep_a < min_resolved_a:
            sleep_a = None
            notes.append(f"This meter cannot resolve the sleep current, which is under {1e3 * min_resolved_a:g} mA.")
        if not self.fix_count:
            note = "No phase marks; set phase_pins = true, wire them, and record for longer than the tag's interval."
            return metrics | {"phases": [], "notes": [*notes, note]}
        awake_totals, rows = self._compute_fix_metrics(sleep_a is not None)
        return metrics | awake_totals | {"sleep_current_a": sleep_a, "phases": rows, "notes": notes}


def plot_capture(analysis: CaptureAnalysis, path: Path) -> None:
    """Plot the capture's current, and one fix by phase if it has phase marks, to the image file `path`."""
    figure, panels = plots.create_figure(1 + bool(analysis.example_fix), 1, (10, 3.4))
    time_s, min_current_a, max_current_a = np.vstack(analysis.envelope).T
    panels[0].fill_between(time_s - time_s[0], 1e3 * min_current_a, 1e3 * max_current_a, color=plots.BLUE, step="post")
    panels[0].set(title=f"{analysis.path.name}, measured", xlabel="time (s)", ylabel="current (mA)")
    if fix := analysis.example_fix:
        time_ms, current_ma = 1e3 * (fix.time_s - fix.time_s[0]), 1e3 * fix.current_a
        panels[1].plot(time_ms, current_ma, color=plots.BLACK, linewidth=0.8)
        for name, code in PIN_CODES.items():
            if code != _SLEEP_CODE and code in fix.pins:
                panels[1].fill_between(time_ms, current_ma, where=fix.pins == code, label=name, alpha=0.6)
        panels[1].set(title="One fix", xlabel="time (ms)", ylabel="current (mA)")
        panels[1].legend()
    plots.save_figure(figure, path)
