"""Runs one agent to its end, however it ends, and makes a checked session of it."""

import asyncio
import contextlib
import copy
import dataclasses
import itertools
import math
import numbers
import time
from collections.abc import Callable, Mapping
from typing import Any

from configs.errors import LockstepError, summarize
from configs.sections import AGENT
from configs.user_code import user_traceback
from rollout.agents.catalog import Agent
from rollout.agents.episode import AgentResult, Episode
from rollout.agents.generation import OutOfRoom, check_ids
from rollout.environments.live import EnvironmentFailure, LiveEnvironment
from rollout.json_values import to_json_value
from rollout.metadata import raw_stop_reason, reward_extras_of
from rollout.trajectory import Session, SessionId, Trajectory
from workers.tokens.columns import KEPT_SETS
from workers.tokens.routes import ROUTES

CLEANUP_SECONDS = 5.0
_LEAST_WAIT_SECONDS = 0.1

Clock = Callable[[], float]


async def run_session(agent: Agent, episode: Episode, timeout: float | None, clock: Clock = time.monotonic) -> Session:
    """It raises only if the engine failed. The caller releases the environment."""
    session = await _run(agent, episode, timeout, clock)
    if episode.live_environment:
        session = await _graded(session, episode.live_environment, episode)
    tools = episode.tools
    session = dataclasses.replace(session, tool_use=dict(tools.use), tool_calls=list(tools.calls))
    generator = episode.generator
    return dataclasses.replace(session, cut_turns=generator.cut_turns, cut_replies=generator.cut_replies)


async def _graded(session: Session, environment: LiveEnvironment, episode: Episode) -> Session:
    """An agent's own score takes the place of the grade, as it does of the scorers."""
    if not session.error and not session.discarded and session.score is None:
        try:
            session = dataclasses.replace(session, grade=await environment.grade())
        except EnvironmentFailure as failure:
            session = _failed(episode, failure.stage, str(failure))
    return dataclasses.replace(session, prompt=environment.prompt)


async def _ends_in_time(task: "asyncio.Task[Any]", timeout: float | None, clock: Clock) -> bool:
    """The clock may stand still."""
    deadline = clock() + (math.inf if timeout is None else timeout)
    while not task.done() and (left := deadline - clock()) > 0:
        await asyncio.wait([task], timeout=None if timeout is None else max(left, _LEAST_WAIT_SECONDS))
    return task.done()


async def _run(agent: Agent, episode: Episode, timeout: float | None, clock: Clock) -> Session:
    generator = episode.generator
    running = asyncio.create_task(_result_of(agent, episode))
    release_error: BaseException | None = None
    try:
        in_time = await _ends_in_time(running, timeout, clock)
    finally:
        running.cancel()
        generator.close()
        await asyncio.wait([running], timeout=CLEANUP_SECONDS)  # An agent may ignore its cancellation.
        try:
            await episode.tools.release()
        except Exception as error:
            release_error = error
    if generator.engine_fault:
        raise generator.engine_fault
    if not in_time:
        return _failed(episode, "timeout", f"did not end within {AGENT}.session_timeout={timeout:g} s.")
    outcome = asyncio.CancelledError() if running.cancelled() else running.result()
    if isinstance(outcome, EnvironmentFailure):
        return _failed(episode, outcome.stage, str(outcome))
    if isinstance(outcome, BaseException):
        return _failed(episode, summarize(outcome), f"raised:\n{user_traceback(outcome)}")
    if release_error:
        return _failed(episode, summarize(release_error), f"could not release a tool:\n{user_traceback(release_error)}")
    try:
        return _session_of(_as_result(outcome), episode)
    except (TypeError, ValueError, RecursionError, LockstepError) as error:
        return _failed(episode, "bad result", f"returned something that cannot be trained on: {error}.")


def failed_session(session: SessionId, trajectories: list[Trajectory], turns: int, detail: str, error: str) -> Session:
    metadata = {"rollout_stop_reason": f"env_error:{detail}", "rollout_turns": turns}
    return Session(session, trajectories, metadata, error=error)


async def _result_of(agent: Agent, episode: Episode) -> Any:
    try:
        await _start_environment(episode)
        return await agent.run(episode)
    except (Exception, SystemExit) as error:
        # A client of the gateway raises its own error for a dialogue that has no more room.
        full = episode.generator.out_of_room
        if full and episode.trajectories and _is_caused_by_lack_of_room(error):
            return AgentResult(stop_reason=full.stop_reason)
        return error.exceptions[0] if isinstance(error, ExceptionGroup) else error


async def _start_environment(episode: Episode) -> None:
    environment = episode.live_environment
    if environment is None:
        return
    await environment.start(episode.row)
    if environment.prompt:  # The row is the session's own copy. Every agent starts from its messages.
        environment.prompt = episode.renderer.with_pictures(environment.prompt)
        episode.row.messages[:] = copy.deepcopy(environment.prompt)
        episode.tools.shared.messages[:] = episode.row.messages


def _is_caused_by_lack_of_room(error: BaseException | None, depth: int = 0) -> bool:
    if error is None or depth > 20:
        return False
    causes = [error.__cause__, *getattr(error, "exceptions", ())]
    is_refusal = isinstance(error, OutOfRoom) or "context_length_exceeded" in f"{getattr(error, 'code', '')} {error}"
    return is_refusal or any(_is_caused_by_lack_of_room(cause, depth + 1) for cause in causes)


def _failed(episode: Episode, detail: str, error: str) -> Session:
    """What it had generated goes to the dumps."""
    outputs = []
    for usable in _usable(episode):
        ids = (list(usable.prompt_ids), list(usable.response_ids))
        output = _with_media(Trajectory(*ids, list(usable.loss_mask), images=usable.images), episode)
        output.messages = episode.transcript.turns_of(output)
        outputs.append(output)
    session = failed_session(episode.id, outputs or [_unanswered(episode)], episode.generator.responses, detail, error)
    return dataclasses.replace(session, messages=session.final.messages)


def _unanswered(episode: Episode) -> Trajectory:
    with contextlib.suppress(LockstepError, ValueError):  # The agent may have spoilt its row.
        return _with_media(episode.conversation().trajectory, episode)
    return Trajectory([])


def _usable(episode: Episode) -> list[Trajectory]:
    usable = []
    for trajectory in episode.trajectories:
        with contextlib.suppress(TypeError, ValueError, LockstepError):
            _check(trajectory, episode)
            usable.append(trajectory)
    return usable


def _as_result(returned: Any) -> AgentResult:
    if isinstance(returned, AgentResult):
        return returned
    if isinstance(returned, Mapping):
        unknown = returned.keys() - {field.name for field in dataclasses.fields(AgentResult)}
        if unknown:
            raise ValueError(f"a dict may have trajectories, score, stop_reason and metadata, but it has {unknown}")
        return AgentResult(**returned)
    if isinstance(returned, Trajectory):
        return AgentResult([returned])
    if isinstance(returned, list | tuple):
        return AgentResult(returned)
    return AgentResult(score=returned)


def _session_of(result: AgentResult, episode: Episode) -> Session:
    trajectories = _checked_trajectories(result, episode)
    score = _checked_score(result.score)
    metadata = _metadata(result, trajectories[-1].metadata if trajectories else None, episode)
    if not trajectories:
        if result.stop_reason is None and raw_stop_reason(metadata) == "unknown":
            metadata["rollout_stop_reason"] = "discarded_by_pipeline"
        return Session(episode.id, [_unanswered(episode)], metadata, discarded=True)
    metadata = episode.malformed_calls.added_to(metadata, episode.generator.responses)
    final = trajectories[-1]
    answer = episode.tokenizer.decode(final.response_ids, skip_special_tokens=True)
    last_reply = episode.tokenizer.decode(_last_turn(final), skip_special_tokens=True)
    if last_reply == answer:
        last_reply = answer  # One string to store, not two.
    outputs = [_finished(each, episode) for each in trajectories]
    turns = outputs[-1].messages
    if turns and turns[-1]["content"] == last_reply:
        turns[-1]["content"] = last_reply  # Likewise.
    messages = episode.transcript.dialogue_of(final, turns)
    return Session(episode.id, outputs, metadata, answer, last_reply, score, messages=messages)


def _finished(trajectory: Trajectory, episode: Episode) -> Trajectory:
    """A copy, as a thread of the agent's may live on, and its metadata may not survive pickling."""
    trajectory = _with_media(trajectory, episode)
    messages = episode.transcript.turns_of(trajectory)
    return dataclasses.replace(trajectory.compacted(), metadata=_plain_dict(trajectory.metadata), messages=messages)


def _with_media(trajectory: Trajectory, episode: Episode) -> Trajectory:
    """A copy. An image whose placeholders the agent has cut off, after the last sampled token, is left out."""
    ends = trajectory.turn_ends
    read = len(trajectory.prompt_ids) + ends[-1] + 1 if ends else 0
    media = episode.renderer.format.locate(trajectory.ids, trajectory.images, read)
    return dataclasses.replace(trajectory, images=[ref.picture for ref in media], media=media)


def _checked_trajectories(result: AgentResult, episode: Episode) -> list[Trajectory]:
    given = episode.trajectories if result.trajectories is None else result.trajectories
    trajectories: list[Trajectory] = [given] if isinstance(given, Trajectory) else list(given)
    for trajectory in trajectories:
        _check(trajectory, episode)
    if len({id(each) for each in trajectories}) < len(trajectories):
        raise ValueError("it lists a trajectory twice")
    return trajectories


def _checked_score(given: Any) -> float | None:
    if given is None:
        return None
    score = to_json_value(given)
    if not isinstance(score, numbers.Real):
        raise ValueError(f"the score must be a finite number, but is {given!r:.80}")
    return float(score)


def _last_turn(trajectory: Trajectory) -> list[int]:
    mask = trajectory.loss_mask
    if not any(mask):
        return []
    end = trajectory.turn_ends[-1] + 1
    start = end
    while start and mask[start - 1]:
        start -= 1
    return trajectory.response_ids[start:end]


def _plain_dict(metadata: Any) -> dict[str, Any]:
    plain = to_json_value(metadata)
    if plain is None:
        return {}
    return plain if isinstance(plain, dict) else {"value": plain}


def _metadata(result: AgentResult, of_final: Any, episode: Episode) -> dict[str, Any]:
    """The tools' part is read only now, as their `release` may have written to it."""
    of_tools = _plain_dict(episode.tools.shared.metadata)
    metadata = {
        "rollout_turns": episode.generator.responses,
        **of_tools,
        **_plain_dict(of_final),
        **_plain_dict(result.metadata),
    }
    if result.stop_reason is not None:
        metadata["rollout_stop_reason"] = to_json_value(result.stop_reason)
    if extras := reward_extras_of(of_tools):
        metadata["reward_extra_info"] = reward_extras_of(metadata) | extras
    return metadata


def _check(trajectory: Any, episode: Episode) -> None:
    if not isinstance(trajectory, Trajectory):
        raise TypeError(f"{trajectory!r:.80} is not a Trajectory")
    plan = episode.generator.plan
    trajectory.check_lengths()
    check_ids(trajectory.prompt_ids, trajectory.ids, plan.vocabulary_size)
    mask = trajectory.loss_mask
    if not set(mask) <= {0, 1}:
        raise ValueError("a mask must be zeros and ones")
    if not all(map(math.isfinite, trajectory.rollout_log_probs or ())):
        raise ValueError("rollout log probabilities must be finite")
    for position, reward in trajectory.turn_rewards.items():
        is_sampled = 0 <= position < len(mask) and mask[position]
        if not is_sampled or not math.isfinite(reward):
            raise ValueError("a turn reward must be finite, and on a sampled token")
    if any(mask) and len(trajectory.prompt_ids) + trajectory.turn_ends[-1] >= plan.context_length:
        raise ValueError(f"a trajectory has sampled tokens beyond the context of {plan.context_length}")
    if plan.sampling.records_sets and any(mask) and KEPT_SETS not in trajectory.recorded:
        raise ValueError("replay_top_p is on, but a trajectory has no top-p sets. Grow it with append_generation")
    if plan.sampling.records_routes and any(mask) and ROUTES not in trajectory.recorded:
        raise ValueError("router_replay.mode is R3, but a trajectory has no routes. Grow it with append_generation")
    trajectory.check_top_p_sets()
    if plan.sampling.banned_ids or trajectory.images:
        _check_images(_with_media(trajectory, episode), plan.sampling.banned_ids)


def _check_images(trajectory: Trajectory, banned_ids: tuple[int, ...]) -> None:
    is_trained = [0] * len(trajectory.prompt_ids) + list(trajectory.loss_mask)
    in_images = any(any(is_trained[ref.start : ref.stop]) for ref in trajectory.media)
    if in_images or not set(banned_ids).isdisjoint(itertools.compress(trajectory.ids, is_trained)):
        raise ValueError("the tokens of an image must have mask 0")
