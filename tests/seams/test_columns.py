"""Something new per token goes from an engine to a loss. Only this file knows of it."""

import asyncio
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from configs.schema import ActorConfig
from reward.score import Score
from rollout.trajectory import Trajectory
from tests.support.agents import ROW, Puppet, byte_tokenizer, run_agent
from tests.support.sessions import scored
from trainer.collection.scored import ScoredSession
from trainer.learning.experience import Experience
from workers.decoding.requests import Generation
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import KEPT_SETS, LOG_PROBS, Column, Columns, TokenSets
from workers.training.objective import LossTerm, Needs, Objective, TermLoss

VERSION = Column("weight_version")
TEACHER = Column("teacher_top_two")
ROUTES = Column("routes", per_token=True, read_by_model=True)


class Recorder(Puppet):
    """Its weights move on with each request. Every other entry can be told from its token."""

    async def generate(self, request):
        generation = await super().generate(request)
        sampled = np.array(generation.token_ids)
        read = np.array([*request.prompt_ids, *sampled[:-1]], np.int16)
        columns = {
            VERSION: np.full(len(sampled), len(self.requests)),
            TEACHER: np.stack([sampled, -sampled], axis=1).astype(np.float32),
            ROUTES: np.stack([read, read + 1], axis=1),
            KEPT_SETS: TokenSets.of([[token] * (1 + token % 3) for token in sampled]),
        }
        return dataclasses.replace(generation, columns=Columns(columns))


class WeighedByVersion(LossTerm):
    needs = Needs(outputs=(LOG_PROBS,), columns=(VERSION, TEACHER))

    def loss(self, inputs):
        return TermLoss("weighed", inputs[LOG_PROBS] * inputs[VERSION] * inputs[TEACHER][:, 0])


async def agent(episode):
    chat = episode.conversation()
    await chat.reply(stop=["!"])  # Two requests, and a cut in the second.
    await chat.reply({"role": "user", "content": "more"})
    chat.trajectory.response_mask[1] = 0


def assert_aligned(batch):
    actions = batch.tokens[batch.is_action].tolist()
    assert batch.columns[TEACHER].tolist() == [[token, -token] for token in actions]
    assert [each.tolist() for each in batch.columns[KEPT_SETS]] == [[token] * (1 + token % 3) for token in actions]
    for sequence, start in enumerate(batch.offsets[:-1]):
        inputs = batch.inputs(sequence).tolist()
        assert batch.columns[ROUTES][start : start + len(inputs)].tolist() == [[token, token + 1] for token in inputs]


def test_new_columns_pass_through_stop_strings_turns_masks_rejection_and_micro_batches():
    tokenizer = byte_tokenizer()
    sessions = []
    for replies in [("abcdefghij" * 7 + "!cut", "xyz"), ("pq!", "r")]:
        session = asyncio.run(run_agent(agent, Recorder(tokenizer, *replies), tokenizer))
        sessions.append(ScoredSession(ROW, pickle.loads(pickle.dumps(session)), Score(1.0)))
    batch = Experience.of(sessions).batch
    versions = [1] * 63 + [2] * 7 + [3] * 4 + [1] * 2 + [2] * 2
    assert batch.columns[VERSION].tolist() == versions
    assert_aligned(batch)

    keep = np.arange(batch.num_actions) % 3 > 0
    objective = Objective([WeighedByVersion()], ActorConfig())
    mini_batch = objective.prepare(batch.keeping(keep))
    total = 0
    for sequence in (1, 0):
        micro_batch = mini_batch.select(np.array([sequence]))
        assert_aligned(micro_batch)
        total += objective.evaluate({LOG_PROBS: torch.ones(micro_batch.num_actions)}, micro_batch).total
    assert total.item() == pytest.approx((batch.tokens[batch.is_action] * versions)[keep].mean())


def test_what_nothing_recorded_is_blank():
    recorded, bare = scored("a", 0, 1.0, [[]]), scored("a", 1, 0.0, [[9]])
    columns = {
        VERSION: np.array([4, 4]),
        TEACHER: np.ones((2, 2), np.float32),
        ROUTES: np.array([8, 5]),
        KEPT_SETS: TokenSets.of([[5], [6, 7]]),
    }
    recorded.session.final.append_generation(Generation([5, 6], [-1.0, -1.0], "stop", Columns(columns)))
    joined = Experience.of([bare, recorded]).batch.columns
    assert joined[VERSION].tolist() == [-1, 4, 4]
    np.testing.assert_array_equal(joined[TEACHER], [[np.nan, np.nan], [1, 1], [1, 1]])
    assert joined[ROUTES].tolist() == [-1] * 4 + [-1, -1, 8, 5, -1]
    assert joined[KEPT_SETS] == TokenSets.of([[], [5], [6, 7]])


def test_an_agent_may_shorten_its_response_and_go_on():
    trajectory = Trajectory([1])
    trajectory.append_generation(Generation([5, 6, 7], [-1.0] * 3, "stop", Columns({VERSION: np.array([1, 2, 3])})))
    del trajectory.response_ids[1:], trajectory.response_mask[1:], trajectory.rollout_log_probs[1:]
    assert trajectory.columns()[VERSION].tolist() == [1]
    trajectory.append_generation(Generation([8], [-1.0], "stop", Columns({VERSION: np.array([9])})))
    assert trajectory.columns()[VERSION].tolist() == [1, 9]


@pytest.mark.parametrize(("column", "entries"), [(VERSION, 1), (VERSION, 3), (ROUTES, 1)])
def test_a_column_of_the_wrong_length_is_refused_where_it_enters(column, entries):
    columns = Columns({column: np.zeros(entries)})
    with pytest.raises(ValueError, match=f"2 response tokens but {entries} entries of {column.name}"):
        Trajectory([1]).append_generation(Generation([5, 6], [-1.0, -1.0], "stop", columns))
    with pytest.raises(ValueError, match=f"{column.name} has {entries} entries"):
        TokenBatch.of([[1]], [[5, 6]], [[1, 1]], [0]).with_columns(columns)


@given(st.lists(st.lists(st.tuples(st.integers(0, 9), st.booleans()), max_size=5), min_size=1, max_size=5), st.data())
def test_select_and_keeping_cut_every_kind_of_column(responses, data):
    tokens = [[token for token, _ in response] for response in responses]
    masks = [[is_action for _, is_action in response] for response in responses]
    batch = TokenBatch.of([[3, 4]] * len(responses), tokens, masks, [0] * len(responses))
    actions = batch.tokens[batch.is_action]
    columns = {
        TEACHER: np.stack([actions, -actions], axis=1),
        ROUTES: np.stack([batch.tokens, batch.tokens + 1], axis=1),
        KEPT_SETS: TokenSets.of([[token] * (1 + token % 3) for token in actions]),
    }
    keep = np.array([data.draw(st.booleans()) for _ in actions], bool)
    batch = batch.with_columns(columns).keeping(keep)
    assert batch.tokens[batch.is_action].tolist() == actions[keep].tolist()
    assert_aligned(batch)
    assert_aligned(batch.select(np.array(data.draw(st.lists(st.integers(0, len(batch) - 1), max_size=5)), int)))
