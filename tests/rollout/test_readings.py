"""A token's route holds only while the tokens up to it stay as the engine read them."""

import asyncio
import zlib

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollout.agents.generation import GenerationPlan, Generator
from rollout.prompts import PromptFormat
from rollout.trajectory import SessionId, Trajectory
from workers.decoding.requests import Generation, Sampling
from workers.tokens.columns import Columns
from workers.tokens.routes import ROUTES

PLAN = GenerationPlan(1, Sampling(records_routes=True), 100, 200, 0, False, 10)
FORMAT = PromptFormat(100, "error", {}, 10, "the limit")
TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=4)


def true_routes(ids):
    """Each follows from all the tokens up to its own."""
    return [zlib.crc32(bytes(ids[: place + 1])) for place in range(len(ids))]


class Engine:
    sent = 0

    async def generate(self, request):
        routes = true_routes([*request.prompt_ids, *self.reply[:-1]])[request.routes_from :]
        self.sent += len(routes)
        return Generation(self.reply, [-1.0] * len(self.reply), "stop", Columns({ROUTES: np.array(routes)}))


def generate(engine, trajectory, reply, added=()):
    engine.reply = reply
    asyncio.run(
        Generator(engine, None, PLAN, SessionId("a", 0), 0, True, None, FORMAT).extend(trajectory, added, None, ())
    )


def edit(trajectory, kind, place):
    if kind == "cut":
        for own in (trajectory.response_ids, trajectory.response_mask, trajectory.rollout_log_probs):
            del own[place:]
    elif kind == "insert":
        trajectory.prompt_ids.insert(0, place % 2)
    elif kind == "change" and place < len(trajectory.response_ids):
        trajectory.response_ids[place] ^= 1


@given(TOKENS, st.lists(st.tuples(TOKENS, st.sampled_from(["none", "cut", "insert", "change"]), st.integers(0, 6))))
def test_no_edit_leaves_a_wrong_route_and_the_next_turn_brings_all_that_are_missing(prompt, turns):
    engine, trajectory = Engine(), Trajectory(prompt)
    for reply, kind, place in turns[:8]:
        generate(engine, trajectory, reply)
        assert trajectory.columns()[ROUTES].tolist()[:-1] == true_routes(trajectory.ids[:-1])
        edit(trajectory, kind, place)
        kept = trajectory.compacted().columns().get(ROUTES, [-1] * len(trajectory.ids))
        assert all(own in (-1, true) for own, true in zip(kept, true_routes(trajectory.ids), strict=True))


def test_the_engine_sends_each_route_once():
    engine, trajectory = Engine(), Trajectory([1, 2, 3])
    for _ in range(5):
        generate(engine, trajectory, [4, 5], added=[6])
    assert engine.sent == len(trajectory.ids) - 1
