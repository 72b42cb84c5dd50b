"""What an agent may return, and what becomes of it."""

import asyncio
import threading

import numpy as np
import pytest

from reward.score import Score
from rollout.agents import AgentResult, Trajectory
from tests.support.agents import ROW, Puppet, byte_tokenizer, pieces, play, run_agent
from trainer.collection.scored import ScoredSession
from trainer.learning.experience import Experience
from workers.tokens.columns import KEPT_SETS

MORE = {"role": "user", "content": "more"}


def returning(make):
    async def agent(episode):
        first, second = episode.conversation(), episode.conversation([{"role": "user", "content": "sum up"}])
        await second.reply()
        await first.reply()
        return make(first.trajectory, second.trajectory)

    return play(agent, "summary", "answer")


def test_by_default_all_outputs_train_and_the_latest_is_final():
    session = returning(lambda *_: None)
    assert [pieces(each) for each in session.trajectories] == [["summary<|im_end|>"], ["answer<|im_end|>"]]
    assert (session.answer, session.score, session.stop_reason) == ("answer", None, "unknown")
    assert session.metadata == {"rollout_turns": 2}


def test_an_agent_gives_its_outputs_score_reason_and_metadata():
    metadata = {"reward_extra_info": {"n": np.int64(3)}, "lock": threading.Lock(), "rollout_turns": 9}
    session = returning(lambda first, second: AgentResult([first, second], np.float32(0.5), " env_done ", metadata))
    assert (session.answer, session.score, session.stop_reason) == ("summary", 0.5, " env_done ")
    assert (session.metadata["reward_extra_info"], session.metadata["rollout_turns"]) == ({"n": 3}, 9)
    assert "rollout_stop_reason" not in metadata
    assert returning(lambda *_: {"score": 1, "metadata": "no dict"}).metadata["value"] == "no dict"
    assert returning(lambda *_: True).score == 1 and len(returning(lambda first, _: first).trajectories) == 1


def test_an_empty_list_discards_the_session():
    session = returning(lambda *_: [])
    assert (session.discarded, session.stop_reason, session.error) == (True, "discarded_by_pipeline", None)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda *_: float("nan"), "finite number"),
        (lambda *_: "the answer", "finite number"),
        (lambda *_: {"reward": 1}, "a dict may have"),
        (lambda first, _: [first, first], "twice"),
        (lambda *_: Trajectory([1], [10**6]), "token ids from 0"),
        (lambda *_: Trajectory([], [1]), "needs a prompt"),
        (lambda *_: Trajectory([1], [1] * 6000), "beyond the context"),
        (lambda first, _: first.response_ids.append(3) or first, "8 tokens but 7 mask entries"),
    ],
)
def test_a_result_that_cannot_be_trained_on_fails_its_session(make, message):
    session = returning(make)
    assert message in session.error and session.stop_reason == "env_error:bad result"


def test_an_agent_that_runs_out_of_room_is_scored_with_what_it_has():
    async def agent(episode):
        chat = episode.conversation()
        while True:
            await chat.reply(
                {"role": "user", "content": "more"}
            ) if chat.trajectory.response_ids else await chat.reply()

    session = play(agent, *["yes"] * 9, response_length=70)
    assert (session.error, session.stop_reason, session.metadata["rollout_turns"]) == (None, "budget_exhausted", 3)


def test_a_stop_string_ends_the_turn_at_the_token_that_completes_it():
    tokenizer, replies = byte_tokenizer(), []
    engine = Puppet(tokenizer, "x" * 62 + "STOP" + "y" * 500)

    async def agent(episode):
        replies.append(await episode.conversation().reply(stop="STOP"))

    session = asyncio.run(run_agent(agent, engine, tokenizer))
    assert pieces(session.final) == ["x" * 62 + "STOP"] and (replies[0].text, replies[0].finish_reason) == (
        "x" * 62,
        "stop",
    )
    assert len({request.seed for request in engine.requests}) == 2 and session.metadata["rollout_turns"] == 1


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda chat: asyncio.gather(chat.reply(MORE), chat.reply(MORE)), "one turn at a time"),
        (lambda chat: chat.reply(), "turn has ended"),
        (lambda chat: chat.reply(MORE, stop=""), "must not be empty"),
    ],
)
def test_a_reply_that_would_spoil_its_trajectory_is_refused(misuse, message):
    async def agent(episode):
        chat = episode.conversation()
        await chat.reply()
        await misuse(chat)

    assert message in play(agent, "a", "b", "c").error


def test_no_room_for_even_one_reply_is_a_failure():
    async def agent(episode):
        await episode.conversation([{"role": "user", "content": "x" * 999}]).reply()

    assert "the context holds 500" in play(agent, context_length=500).error


def narrowed(mask, ids=(5, 6, 7)):
    async def agent(episode):
        trajectory = Trajectory([1])
        trajectory.append_response_tokens([5, 6, 7], [-1.0] * 3, top_p_sets=[np.array([t, 9]) for t in (5, 6, 7)])
        trajectory.append_response_tokens([8], trainable=False)
        trajectory.response_ids[:3], trajectory.response_mask = ids, mask
        return trajectory

    return play(agent)


def test_top_p_sets_follow_a_mask_that_the_agent_has_changed():
    session = narrowed([1, 0, 1, 0])
    sets = Experience.of([ScoredSession(ROW, session, Score(1.0))]).batch.columns[KEPT_SETS]
    assert sets.ids.tolist() == [5, 9, 7, 9]
    assert list(session.final.rollout_log_probs) == [-1, 0, -1, 0]


@pytest.mark.parametrize(("mask", "ids", "place"), [([1, 1, 1, 1], (5, 6, 7), 3), ([1, 1, 1, 0], (5, 4, 7), 1)])
def test_a_trained_token_that_is_in_no_top_p_set_fails_the_session(mask, ids, place):
    assert f"place {place} of the response has mask 1 and was not sampled" in narrowed(mask, ids).error
