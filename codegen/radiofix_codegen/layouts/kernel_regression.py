"""Kernel regression, with |scan - fingerprint|^2 = |scan|^2 + |fingerprint|^2 - 2 scan . fingerprint.

The fingerprints are stored as packed rows if most anchors are detected, and as sparse columns otherwise.
A Poisson deviance has other terms in place of the two squared norms, and always uses sparse columns.
"""

import numpy as np

from ..builder import COSTS_PER_BIT, COSTS_PER_NAT, ProgramBuilder
from ..model import poisson
from ..model.model_types import Array, KernelRegression
from . import Layout, TemplateVariables, input_encoding
from .grid_search import GridIndex

_PAGE_ROWS = 256  # a sparse entry has one byte for its row within a page
_MAX_PACKED_INPUTS = 256  # a local variable holds two, and Xtensa code fails at 256 locals
_MIN_GROUPS_FOR_EARLY_EXIT = 4  # with fewer, the test costs more instructions than it saves
_MIN_ENTRIES_PER_RUN_TO_UNROLL = 24  # on average; shorter runs would be mostly padding when unrolled four times
# RV32 instruction counts, used only to choose between the two layouts.
_PACKED_WORD_INSTRUCTIONS = 6
_PACKED_GROUP_INSTRUCTIONS = 7
_SPARSE_ENTRY_INSTRUCTIONS = 17


def build_layout(builder: ProgramBuilder, regression: KernelRegression) -> Layout:
    """Store the fingerprints in the layout that is expected to take fewer instructions."""
    fingerprints = regression.fingerprints.astype(np.int64)
    input_count = fingerprints.shape[1]
    variables, max_input = input_encoding.declare_encoding(builder, regression.encoding)
    if regression.is_poisson:
        scan_terms = poisson.compute_scan_terms(np.arange(max_input + 1))
        builder.define_constants(SCAN_TERMS_OFFSET=builder.store_array(scan_terms, "<u2"))
        variables["is_poisson"] = True
        squared_norms = poisson.compute_fingerprint_terms(fingerprints)
        max_scan_term = int(scan_terms.max())
    else:
        squared_norms = (fingerprints**2).sum(axis=1)
        max_scan_term = max_input**2
    builder.check_bound("twice a dot product", 2 * max_input * int(fingerprints.sum(axis=1).max()))
    max_squared_distance = builder.check_bound("a squared distance", squared_norms.max() + input_count * max_scan_term)
    variables["distance_to_cost"] = builder.plan_scaling(
        "a reference point's cost", regression.gamma * COSTS_PER_NAT, max_squared_distance
    )
    is_wide = squared_norms.max() >= 2**16
    norm_dtype = "<u4" if is_wide else "<u2"
    variables["norm_pointer"] = "ptr32" if is_wide else "ptr16"
    fields = {"ROW_SQUARED_NORM": squared_norms.astype(norm_dtype)}
    grid = GridIndex(builder, regression.reference_points)

    pairs = np.pad(fingerprints, ((0, 0), (0, input_count % 2))).reshape(len(fingerprints), -1, 2)
    word_count = pairs.shape[1]
    can_pack = input_count <= _MAX_PACKED_INPUTS and not regression.is_poisson
    groups = _group_words(pairs, max_input) if can_pack else None
    # A scan resembles a fingerprint, so it uses each column about as often as the fingerprints do.
    column_densities = (fingerprints > 0).mean(axis=0)
    sparse_instructions = _SPARSE_ENTRY_INSTRUCTIONS * (column_densities**2).sum()
    if (
        groups
        and _PACKED_WORD_INSTRUCTIONS * word_count + _PACKED_GROUP_INSTRUCTIONS * len(groups) < sparse_instructions
    ):
        name = "packed"
        fields["ROW_PAIRS"] = (pairs[..., 0] | pairs[..., 1] << 16).astype("<u4")
        exit_groups = []
        if len(groups) >= _MIN_GROUPS_FOR_EARLY_EXIT:  # test after a quarter and after half of the groups
            exit_groups = [len(groups) // 4 - 1, len(groups) // 2 - 1]
            last_words = [groups[index][-1] for index in exit_groups]
            cumulative_norms = (pairs**2).sum(axis=2).cumsum(axis=1)
            fields["ROW_PARTIAL_NORMS"] = cumulative_norms[:, last_words].astype(norm_dtype)
        builder.define_constants(SCAN_PAIRS_OFFSET=builder.reserve_scratch(word_count))
        variables |= {"exit_groups": exit_groups, "word_groups": groups, "word_count": word_count}
    else:
        name = "sparse"
        variables |= _store_sparse_columns(builder, fingerprints[grid.row_order])
    variables |= grid.store_rows(fields) | {"cost_template": f"estimators/{name}_distance.py.j2"}
    builder.define_constants(CUTOFF_COST=regression.cutoff_bits * COSTS_PER_BIT)  # replaces the grid's default
    return Layout(name, "estimators/grid_search.py.j2", variables)


def _group_words(pairs: Array, max_input: int) -> list[list[int]] | None:
    """Group the word indices of `pairs`, (points, words, 2), so that each group's dot product fits 16 bits.

    Return None if that of a single word may not fit.
    """
    max_products = pairs.sum(axis=2) * max_input
    if max_products.max() >= 2**16:
        return None
    groups: list[list[int]] = [[]]
    for word_index in range(pairs.shape[1]):
        if max_products[:, [*groups[-1], word_index]].sum(axis=1).max() >= 2**16:
            groups.append([])
        groups[-1].append(word_index)
    return groups


def _split_into_runs(column: Array) -> dict[int, Array]:
    """Return, for each page that has any, the column's non-zero entries as (row within the page, value)."""
    rows = np.flatnonzero(column)
    entries = np.c_[rows % _PAGE_ROWS, column[rows]]
    pages = rows // _PAGE_ROWS
    return {page: entries[pages == page] for page in np.unique(pages).tolist()}


def _store_sparse_columns(builder: ProgramBuilder, fingerprints: Array) -> TemplateVariables:
    """Store each input's column as runs of bytes: a page, a block count, then blocks of (row, value) entries."""
    runs_by_column = [_split_into_runs(column) for column in fingerprints.T]
    run_count = sum(map(len, runs_by_column))
    block_size = 4 if np.count_nonzero(fingerprints) > _MIN_ENTRIES_PER_RUN_TO_UNROLL * run_count else 2
    data = bytearray()
    column_starts = [0]  # in units of two bytes
    for runs in runs_by_column:
        for page, entries in runs.items():
            padded = np.pad(entries, ((0, -len(entries) % block_size), (0, 0)))
            data += bytes([page, len(padded) // block_size]) + padded.astype("u1").tobytes()
        column_starts.append(len(data) // 2)
    is_wide = column_starts[-1] >= 2**16
    builder.define_constants(
        RUNS_OFFSET=builder.store_array(np.frombuffer(data, "u1")),
        COLUMN_STARTS_OFFSET=builder.store_array(np.array(column_starts), "<u4" if is_wide else "<u2"),
        DOT_PRODUCTS_OFFSET=builder.reserve_scratch(-(-len(fingerprints) // 8) * 8),  # cleared 8 words at a time
    )
    return {"column_pointer": "ptr32" if is_wide else "ptr16", "block_size": block_size}
