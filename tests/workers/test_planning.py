import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from configs.schema import PassLimits
from tests.support.trees import tree_size
from workers.model.flops import Work
from workers.tokens.batch import TokenBatch
from workers.training.planning import plan_padded_passes, plan_passes

tokens = st.lists(st.integers(0, 2), max_size=9)
groups = st.lists(st.tuples(tokens.filter(bool), st.lists(tokens, min_size=1, max_size=5)), min_size=1, max_size=6)


def batch_of(groups):
    rows = [(prompt, response, number) for number, (prompt, responses) in enumerate(groups) for response in responses]
    prompts, responses, numbers = zip(*rows, strict=True)
    return TokenBatch.of(prompts, responses, [[1] * len(response) for response in responses], numbers)


def even_groups(count, prompt_length, samples, response_length):
    responses = [[sample] * response_length for sample in range(samples)]
    return batch_of([([100 + group] * prompt_length, responses) for group in range(count)])


def plan(batch, tokens, rows, ranks):
    return plan_passes(batch, np.arange(len(batch)), PassLimits(tokens, rows), ranks)


@given(groups, st.none() | st.integers(1, 40), st.none() | st.integers(1, 4), st.integers(1, 4))
def test_every_row_with_an_action_runs_once_within_the_limits(groups, max_tokens, max_rows, ranks):
    batch = batch_of(groups)
    passes = plan(batch, max_tokens, max_rows, ranks)
    bundles = [bundle for rank in passes for bundle in rank]
    assert len(passes) == ranks and len({len(rank) for rank in passes}) == 1
    assert sorted(row for bundle in bundles for row in bundle.sequences) == np.flatnonzero(batch.action_counts).tolist()
    assert all(any(bundle.sequences for bundle in together) for together in zip(*passes, strict=True))
    for bundle in bundles:
        inputs = [batch.inputs(row) for row in bundle.sequences]
        assert len(bundle.sequences) <= (max_rows or len(batch))
        assert tree_size(inputs) <= bundle.tokens
        if max_tokens and bundle.tokens > max_tokens:  # Only a sequence that is itself too long excuses that.
            assert bundle.tokens <= max(map(len, inputs)) + max_tokens and max(map(len, inputs)) >= max_tokens


@given(groups, st.data())
def test_selecting_rows_keeps_tokens_and_actions_aligned(groups, data):
    batch = batch_of(groups)
    rows = np.array(data.draw(st.permutations(range(len(batch))))[: data.draw(st.integers(0, len(batch)))], int)
    part = batch.select(rows)
    assert part.tokens[part.is_action].tolist() == batch.tokens[batch.is_action][batch.actions_of(rows)].tolist()
    assert [part.inputs(row).tolist() for row in range(len(part))] == [batch.inputs(row).tolist() for row in rows]


@given(groups, st.data())
def test_the_work_of_a_selection_is_that_of_its_groups_trees(groups, data):
    batch = batch_of(groups)
    some = np.flatnonzero([data.draw(st.booleans()) for _ in range(len(batch))])
    part = batch.select(np.array(data.draw(st.permutations(some.tolist())), int))
    sequences = np.flatnonzero([data.draw(st.booleans()) for _ in range(len(part))])
    prefixes = set()
    for sequence in sequences:
        inputs = part.inputs(sequence).tolist()
        prefixes |= {(part.groups[sequence], *inputs[: end + 1]) for end in range(len(inputs))}
    work = Work.of(part, sequences)
    assert (work.tokens, work.pairs) == (len(prefixes), sum(len(prefix) - 1 for prefix in prefixes))


def test_groups_that_fit_stay_whole():
    batch = even_groups(4, prompt_length=50, samples=4, response_length=11)
    for rank in plan(batch, 100, None, 2):
        assert [(bundle.tokens, len(set(batch.groups[bundle.sequences]))) for bundle in rank] == [(90, 1), (90, 1)]


def test_one_group_is_split_to_keep_every_rank_busy():
    passes = plan(even_groups(1, prompt_length=10, samples=8, response_length=101), 10_000, None, 4)
    assert [[bundle.tokens for bundle in rank] for rank in passes] == [[210]] * 4


def test_a_prompt_over_the_budget_is_not_repeated_for_each_response():
    [passes] = plan(even_groups(1, prompt_length=500, samples=8, response_length=11), 100, None, 1)
    assert [bundle.tokens for bundle in passes] == [580]


@given(groups, st.none() | st.integers(1, 40), st.none() | st.integers(1, 4), st.integers(1, 4))
def test_padded_passes_run_every_row_once_and_count_their_padding_against_the_limit(
    groups, max_tokens, max_rows, ranks
):
    batch = batch_of(groups)
    passes = plan_padded_passes(batch, np.arange(len(batch)), PassLimits(max_tokens, max_rows), ranks)
    parts = [bundle.sequences for rank in passes for bundle in rank]
    assert len(passes) == ranks and len({len(rank) for rank in passes}) == 1
    assert sorted(row for part in parts for row in part) == np.flatnonzero(batch.action_counts).tolist()
    assert all(parts) or all(len(part) <= 1 for part in parts)
    for part in parts:
        assert len(part) <= (max_rows or len(batch))
        assert len(part) <= 1 or not max_tokens or len(part) * max(len(batch.inputs(row)) for row in part) <= max_tokens


def test_rows_share_a_padded_pass_unless_it_would_be_mostly_padding():
    batch = batch_of([([1], [[0] * length for length in (10, 900, 60, 1000, 20)])])
    [passes] = plan_padded_passes(batch, np.arange(5), PassLimits(None, None), 1)
    assert [(bundle.sequences, bundle.tokens) for bundle in passes] == [([3, 1], 1900), ([2, 4, 0], 90)]
