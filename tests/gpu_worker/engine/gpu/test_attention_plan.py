"""The tasks of a step cover each row's keys exactly once, within the sizes that a graph has."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_worker.engine.backends.base import GraphShape
from gpu_worker.engine.backends.gpu.attention_plan import TASK_FIELDS, TaskPlanner
from gpu_worker.engine.backends.step_input import StepInput

PAGE = 16
# A sequence has a stem, the number of its pages that it shares, cached tokens and new tokens.
sequences = st.tuples(
    st.integers(0, 1), st.integers(0, 40), st.integers(0, 300), st.sampled_from([1, 1, 1, 2, 9, 40])
)


def step_of(specs):
    specs = sorted(specs, key=lambda spec: spec[3] > 1)
    lengths = [shared * PAGE + own + new for _, shared, own, new in specs]
    width = max(lengths) // PAGE + 1
    tables = np.arange(2 * width, (len(specs) + 2) * width).reshape(-1, 1, width)
    for table, (stem, shared, _, _) in zip(tables, specs, strict=True):
        table[0, :shared] = np.arange(shared) + stem * width
    new_tokens = [spec[3] for spec in specs]
    return StepInput.of([0] * sum(new_tokens), new_tokens, lengths, tables)


def tasks_of(plan, kind):
    assert plan[kind][0] * TASK_FIELDS == len(plan[kind]) - 1
    return plan[kind][1:].reshape(-1, TASK_FIELDS).tolist()


@settings(max_examples=200)
@given(
    st.lists(sequences, min_size=1, max_size=20),
    st.sampled_from([0, 0, 5, 300]),
    st.sampled_from([1, 3, 16]),
    st.sampled_from([1, 7, 66]),
)
def test_each_row_reads_each_of_its_keys_once(specs, window, tile_rows, enough):
    step, planner = step_of(specs), TaskPlanner(PAGE, tile_rows, enough)
    plan, (owners, positions) = planner.plan(step, window, len(specs)), step.locate_rows()
    read, partials = defaultdict(list), defaultdict(list)
    for kind, most in (("wide", tile_rows), ("narrow", 1)):
        for first, count, table, start, end, piece in tasks_of(plan, kind):
            assert 0 < count <= most
            for row, partial in plan["members"][first : first + count].tolist():
                lowest = positions[row] + 1 - window if window else 0
                keys = np.arange(max(start, lowest), min(end, positions[row] + 1))
                assert len(keys)
                pages, own = step.page_tables[0], step.table_starts[owners[row]]
                assert (pages[table + keys // PAGE] == pages[own + keys // PAGE]).all()
                read[row] += keys.tolist()
                partials[row].append(partial + piece if partial >= 0 else None)
    merges = {row: range(first, first + n) for row, first, n in plan["merges"][1:].reshape(-1, 3)}
    for row, position in enumerate(positions):
        assert sorted(read[row]) == list(range(position + 1)[-window:])
        assert sorted(partials[row]) == list(merges.get(row, [None]))
    used = [partial for span in merges.values() for partial in span]
    assert used == list(range(len(used)))
    assert len(used) <= planner.max_partials(step.num_decodes)
    sizes = planner.sizes(GraphShape(len(positions), len(specs), 0))
    assert all(array.size <= sizes[name] for name, array in plan.items())


def keys_loaded(plan):
    return sum(task[4] - task[3] for kind in ("wide", "narrow") for task in tasks_of(plan, kind))


def test_a_shared_prefix_is_read_once_for_each_tile_of_decodes():
    step = step_of([(number % 2, 100, 9, 1) for number in range(64)])
    assert keys_loaded(TaskPlanner(PAGE, 16, 66).plan(step, 0, 64)) == 4 * 1600 + 64 * 10


@pytest.mark.parametrize("own", [9, 25], ids=["sorted first", "sorted last"])
def test_a_short_common_prefix_does_not_cut_a_longer_one_short(own):
    step = step_of([(0, 100, 9, 1)] * 5 + [(0, 8, own, 1)])
    assert keys_loaded(TaskPlanner(PAGE, 16, 66).plan(step, 0, 6)) == 1650 + 128 + own + 1


def test_only_a_long_sequence_is_cut_into_pieces():
    step = step_of([(0, 0, 32_000, 1)] + [(0, 0, 600, 1)] * 255)
    plan = TaskPlanner(PAGE, 16, 66).plan(step, 0, 256)
    assert plan["merges"].tolist() == [1, 0, 0, 12]
    assert len(tasks_of(plan, "narrow")) == 12 + 255
