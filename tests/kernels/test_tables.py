"""The host-side tables: fixed shapes, what they save, and the plans that they refuse."""

import numpy as np
import pytest

from pallas_kernels.gated_delta import Segment, build_chunk_table
from pallas_kernels.paged_attention import QueryRun, build_query_table


def chunk_table(trees, **limits):
    limits = {"num_tokens": 260, "max_segments": 4, "max_trees": 3, "num_slots": 8} | limits
    return build_chunk_table([[Segment(*fields) for fields in tree] for tree in trees], **limits)


def query_table(runs):
    return build_query_table([QueryRun(*fields) for fields in runs], num_tokens=260, max_runs=4)


def layout(table):
    return [(type(column), column.dtype, column.shape) for column in table]


def test_the_most_ragged_plan_has_the_layout_of_an_empty_one():
    assert layout(chunk_table([[(65 * n, 65, 0, 1) for n in range(4)], []])) == layout(chunk_table([]))
    assert layout(query_table([(65 * n, 65, n, 0) for n in range(4)])) == layout(query_table([]))
    assert all(column.dtype == np.int32 and column.ndim == 1 for column in (*chunk_table([]), *query_table([])))


def test_tables_have_no_more_entries_than_tokens():
    assert len(chunk_table([], num_tokens=16, max_segments=784).start) == 16
    assert len(build_query_table([], num_tokens=16, max_runs=784).start) == 16


def test_a_state_is_loaded_only_when_it_is_not_the_running_one():
    table = chunk_table([[(0, 70, 0, 1), (70, 5, 1, 2), (75, 5, 1, 3), (80, 5, 3, 3)]])
    assert table.lane_bounds.tolist() == [0, 5, 5, 5]
    assert table.load[:5].tolist() == [0, -1, -1, 1, -1]
    assert table.store[:5].tolist() == [-1, 1, 2, 3, 3]


def test_a_long_tree_has_a_lane_to_itself():
    trees = [[(n, 1, 0, n + 1)] for n in range(30)] + [[(30, 230, 0, 31)]]
    table = chunk_table(trees, max_segments=31, max_trees=31, num_slots=32)
    assert sorted(np.diff(table.lane_bounds)) == [2] * 15 + [4]


@pytest.mark.parametrize(
    ("trees", "message"),
    [
        ([[(0, 1, 8, 1)]], "Slot 8 .* out of range"),
        ([[(0, 1, 1, 8)]], "Slot 8 .* out of range"),
        ([[(0, 1, -1, 1)]], "Slot -1 .* out of range"),
        ([[(0, 1, 1, -1)]], "Slot -1 .* out of range"),
        ([[(0, 1, 1, 0)]], "writes slot 0"),
        ([[(0, 1, 0, 1)], [(1, 1, 0, 1)]], "Slot 1 is written by tree 1 and also used by tree 0"),
        ([[(0, 1, 0, 1)], [(1, 1, 1, 2)]], "Slot 1 is written by tree 0 and also used by tree 1"),
        ([[(0, 1, 1, 2)], [(1, 1, 0, 1)]], "Slot 1 is written by tree 1 and also used by tree 0"),
        ([[(0, 0, 0, 1)]], "length 0"),
        ([[(259, 2, 0, 1)]], "outside"),
        ([[(-1, 2, 0, 1)]], "outside"),
        ([[(4, 2, 0, 1)], [(0, 5, 0, 2)]], "overlaps"),
        ([[(n, 1, 0, 1) for n in range(5)]], "max_segments=4"),
        ([[(n, 1, 0, n + 1)] for n in range(4)], "max_trees=3"),
    ],
)
def test_unsafe_segments_are_refused(trees, message):
    with pytest.raises(ValueError, match=message):
        chunk_table(trees)


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ([(0, 0, 0, 0)], "length 0"),
        ([(250, 11, 0, 0)], "outside"),
        ([(0, 5, 0, 0), (4, 1, 1, 0)], "overlaps"),
        ([(0, 1, -1, 0)], "negative"),
        ([(0, 1, 0, -1)], "negative"),
        ([(n, 1, 0, 0) for n in range(5)], "max_runs=4"),
    ],
)
def test_unsafe_runs_are_refused(runs, message):
    with pytest.raises(ValueError, match=message):
        query_table(runs)
