"""The table rows of the reference points, sorted into a uniform grid. grid_search.py.j2 reads them."""

import math

import numpy as np

from ..builder import COST_BITS, COSTS_PER_BIT, COSTS_PER_NAT, INT_MAX, MAX_VARIANCE, ProgramBuilder
from ..errors import RadiofixError
from ..model import filter_constants
from ..model.model_types import Array, ReferencePoints
from . import TemplateVariables

MAX_REFERENCE_POINTS = 65_000  # row indices have 16 bits
_MAX_WEIGHT = 4095  # the weight of the best reference point
_MAX_TOTAL_WEIGHT = 2**15  # above this, the kernel halves every sum
_MIN_CELL_LIMIT = 16
_MAX_GATE_SQUARED = 2**29  # a gate of this squared radius covers any map


class GridIndex:
    """A spatial index of reference points, so that a tracked fix visits only the cells around its prediction.

    `row_order` has the index of the reference point in each table row. Raises RadiofixError for too many points.
    """

    def __init__(self, builder: ProgramBuilder, points: ReferencePoints) -> None:
        self._builder = builder
        self._floor = points.floor
        self._xyz = builder.quantise_positions(points.xyz_m)
        point_count = len(self._xyz)
        if point_count > MAX_REFERENCE_POINTS:
            raise RadiofixError(f"the map has {point_count} reference points; the limit is {MAX_REFERENCE_POINTS}")
        max_xy = builder.quantise_positions(builder.model.bounds_m[1])[:2]
        max_cell_count = _MIN_CELL_LIMIT
        if builder.model.uses_motion_prior:  # finer cells skip more rows, and each takes two bytes of the table
            max_cell_count = max(_MIN_CELL_LIMIT, min(4 * point_count, 400 + point_count // 8))
        self._cell_shift = next(shift for shift in range(15) if np.prod((max_xy >> shift) + 1) <= max_cell_count)
        self.width, self._height = ((max_xy >> self._cell_shift) + 1).tolist()  # in cells
        self._diagonal_squared = int((max_xy**2).sum())
        cells = (self._xyz[:, 1] >> self._cell_shift) * self.width + (self._xyz[:, 0] >> self._cell_shift)
        self.row_order = np.argsort(cells, kind="stable")
        self._cell_starts = np.searchsorted(cells[self.row_order], np.arange(self.width * self._height + 1))

    def store_rows(self, fields: dict[str, Array]) -> TemplateVariables:
        """Store a row for each reference point, its position followed by `fields`, and declare the search.

        Each field's name becomes a constant: its index in a pointer of the field's item size. A field may have more
        rows than there are reference points. Those rows have no position, and form one more cell after the last.
        """
        builder = self._builder
        point_count = len(self.row_order)
        rows = self._pack_rows(fields)
        builder.define_constants(
            ROWS_OFFSET=builder.store_array(rows),
            ROW_BYTES=rows.dtype.itemsize,
            POINT_COUNT=point_count,
            CELL_STARTS_OFFSET=builder.store_array(np.append(self._cell_starts, len(rows)), "<u2"),
            CELL_SHIFT=self._cell_shift,
            GRID_WIDTH=self.width,
            GRID_HEIGHT=self._height,
            CANDIDATES_OFFSET=builder.reserve_scratch(2 * max(point_count, len(rows) - point_count)),
        )
        inflates_radius = self._declare_excess_cost_test()
        self._declare_gate()
        return {
            "clamps_gate": builder.model.gate_variances > filter_constants.GATE_VARIANCES,
            "limits_excess_increment": self._declare_excess_increment_limit(),
            "is_tempered": self._declare_tempering(),
            "has_exact_squares": self._declare_weighted_mean(),
            "inflates_by_excess_cost": inflates_radius,
            "inflates_radius": inflates_radius,
            "has_priors": False,
            "has_outside_points": False,
            "has_uncertainty": False,
        }

    def _pack_rows(self, fields: dict[str, Array]) -> Array:
        """Return the rows as an aligned structured array in `row_order`, and define each field's index."""
        model = self._builder.model
        row_count = max(map(len, fields.values()))
        fields = {"ROW_XYZ": self._xyz[:, : 3 if model.has_z else 2].astype("<u2")} | fields
        if len(model.floors) > 1:
            fields["ROW_FLOOR"] = self._floor.astype("u1")
        row_dtype = np.dtype([(name, values.dtype, values.shape[1:]) for name, values in fields.items()], align=True)
        rows = np.zeros(row_count, row_dtype)
        for name, values in fields.items():
            rows[name][: len(values)] = np.concatenate([values[self.row_order], values[len(self.row_order) :]])
            offset_bytes = dict(row_dtype.fields or ())[name][1]
            self._builder.define_constants(**{name: offset_bytes // values.dtype.itemsize})
        return rows

    def _declare_excess_cost_test(self) -> bool:
        """Declare the test of a scan's excess cost. Return whether that cost also inflates the radius."""
        builder = self._builder
        calibration = builder.model.calibration
        variance_per_cost = round(builder.quantise_variance(calibration.excess_cost_std_m) / COSTS_PER_NAT)
        doubtful_cost = round(calibration.doubtful_excess_nats * COSTS_PER_NAT)
        builder.reserve_state("EXCESS_COST_SUM")
        builder.define_constants(
            DETECTION_COST=round(calibration.detection_cost_nats * COSTS_PER_NAT),
            MISSING_COST=0,
            TYPICAL_EXCESS_COST=round(calibration.typical_excess_nats * COSTS_PER_NAT),
            DOUBTFUL_EXCESS_COST=builder.check_bound("the limit of the excess cost", doubtful_cost, 2**28),
            VARIANCE_PER_EXCESS_COST=variance_per_cost,
            MAX_EXCESS_COST=MAX_VARIANCE // max(variance_per_cost, 1),
        )
        return variance_per_cost > 0

    def _declare_excess_increment_limit(self) -> bool:
        """Declare the limit on one scan's contribution to the cumulative excess cost. Return whether there is one."""
        limit_nats = self._builder.model.max_excess_increment_nats
        if math.isinf(limit_nats):
            return False
        self._builder.define_constants(MAX_EXCESS_INCREMENT=round(limit_nats * COSTS_PER_NAT))
        return True

    def _declare_gate(self) -> None:
        """Declare the validation gate around the prediction."""
        builder = self._builder
        calibration = builder.model.calibration
        bandwidth_variance = min(builder.quantise_variance(calibration.bandwidth_m), MAX_VARIANCE // 4)
        initial_radius = round((1.3 * calibration.error_m + 1) / builder.unit_m)  # the first guess of a square root
        gate_variances = builder.model.gate_variances
        builder.reserve_state("GATE_RADIUS")
        builder.define_constants(
            GATE_VARIANCES_Q2=round(4 * gate_variances),
            MAX_GATE_SQUARED=_MAX_GATE_SQUARED,
            MAX_GATED_VARIANCE=round(_MAX_GATE_SQUARED / gate_variances),
            MIN_GATE_SQUARED=round(filter_constants.MIN_GATE_BANDWIDTHS**2 * bandwidth_variance),
            INITIAL_GATE_RADIUS=min(initial_radius, 2**14),
        )

    def _declare_tempering(self) -> bool:
        """Declare the exponent of a tracked scan's likelihood, and return whether it differs from 1.

        The kernel multiplies a candidate's whole cost by the exponent, so the motion prior's cost is divided by it.
        """
        model = self._builder.model
        exponent = model.tracked_likelihood_exponent
        self._builder.define_constants(
            HALF_NAT_Q20=round(COSTS_PER_NAT / 2 / exponent * 2**20),
            LIKELIHOOD_EXPONENT_Q8=round(256 * exponent),
            TEMPERED_CUTOFF_COST=round(filter_constants.CUTOFF_BITS * COSTS_PER_BIT / exponent),
            TEMPERED_COSTS_PER_BIT=round(COSTS_PER_BIT / exponent),
        )
        return exponent != 1

    def _declare_weighted_mean(self) -> bool:
        """Declare the weighted mean and variance of the candidates.

        Squared distances are shifted right so that their sum fits. Return whether the dropped bits must be summed
        separately, which is so on a site that is large compared with the kernel bandwidth.
        """
        builder = self._builder
        max_total = _MAX_TOTAL_WEIGHT + _MAX_WEIGHT
        square_shift = max(0, math.ceil(math.log2(max(self._diagonal_squared, 1) * max_total / INT_MAX)))
        builder.check_bound("the sum of weighted offsets", max_total * int(self._xyz.max()))
        builder.check_bound("the sum of weighted squares", max_total * (self._diagonal_squared >> square_shift))
        builder.check_bound("the sum of the squares' remainders", 2 * max_total << square_shift)
        weight_by_cost = _MAX_WEIGHT * 2 ** (-np.arange(COSTS_PER_BIT) / COSTS_PER_BIT)
        builder.define_constants(
            WEIGHT_BY_COST_OFFSET=builder.store_array(weight_by_cost, "<u2"),
            INFINITE_COST=2**30 - 1,
            CUTOFF_COST=filter_constants.CUTOFF_BITS * COSTS_PER_BIT,
            COST_BITS=COST_BITS,
            COSTS_PER_BIT=COSTS_PER_BIT,
            MAX_TOTAL_WEIGHT=_MAX_TOTAL_WEIGHT,
            SQUARE_SHIFT=square_shift,
        )
        return bool(2**square_shift > builder.quantise_variance(builder.model.calibration.bandwidth_m) / 8)
