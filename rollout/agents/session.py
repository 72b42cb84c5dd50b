"""Runs one agent to its end, however it ends, and makes a checked session of it."""

import asyncio
import contextlib
import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any

from configs.errors import LockstepError, summarize
from configs.user_code import user_traceback
from rollout.agents.catalog import SECTION, Agent
from rollout.agents.episode import AgentResult, Episode
from rollout.agents.generation import OutOfRoom, check_ids
from rollout.json_values import to_json_value
from rollout.metadata import raw_stop_reason, reward_extras_of
from rollout.trajectory import Session, SessionId, Trajectory

CLEANUP_SECONDS = 5.0


async def run_session(agent: Agent, episode: Episode, timeout: float | None) -> Session:
    """It raises only if the engine failed."""
    session = await _run(agent, episode, timeout)
    return dataclasses.replace(session, tool_use=dict(episode.tools.use))


async def _run(agent: Agent, episode: Episode, timeout: float | None) -> Session:
    generator = episode.generator
    running = asyncio.create_task(_result_of(agent, episode))
    release_error: BaseException | None = None
    try:
        in_time = (await asyncio.wait([running], timeout=timeout))[0]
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
        return _failed(episode, "timeout", f"did not end within {SECTION}.session_timeout={timeout:g} s.")
    outcome = asyncio.CancelledError() if running.cancelled() else running.result()
    if isinstance(outcome, BaseException):
        return _failed(episode, summarize(outcome), f"raised:\n{user_traceback(outcome)}")
    if release_error:
        return _failed(episode, summarize(release_error), f"could not release a tool:\n{user_traceback(release_error)}")
    try:
        return _session_of(_as_result(outcome), episode)
    except (TypeError, ValueError, RecursionError) as error:
        return _failed(episode, "bad result", f"returned something that cannot be trained on: {error}.")


def failed_session(session: SessionId, trajectories: list[Trajectory], turns: int, detail: str, error: str) -> Session:
    metadata = {"rollout_stop_reason": f"env_error:{detail}", "rollout_turns": turns}
    return Session(session, trajectories, metadata, error=error)


async def _result_of(agent: Agent, episode: Episode) -> Any:
    try:
        return await agent.run(episode)
    except (Exception, SystemExit) as error:
        # A client of the gateway raises its own error for a dialogue that has no more room.
        if (full := episode.generator.out_of_room) and episode.trajectories and _is_caused_by_lack_of_room(error):
            return AgentResult(stop_reason=full.stop_reason)
        return error.exceptions[0] if isinstance(error, ExceptionGroup) else error


def _is_caused_by_lack_of_room(error: BaseException | None, depth: int = 0) -> bool:
    if error is None or depth > 20:
        return False
    causes = [error.__cause__, *getattr(error, "exceptions", ())]
    is_refusal = isinstance(error, OutOfRoom) or "context_length_exceeded" in f"{getattr(error, 'code', '')} {error}"
    return is_refusal or any(_is_caused_by_lack_of_room(cause, depth + 1) for cause in causes)


def _failed(episode: Episode, detail: str, error: str) -> Session:
    """What it had generated is kept for the dumps."""
    kept = [
        Trajectory(list(each.prompt_ids), list(each.response_ids), list(each.loss_mask)) for each in _usable(episode)
    ]
    return failed_session(episode.id, kept or [_unanswered(episode)], episode.generator.responses, detail, error)


def _unanswered(episode: Episode) -> Trajectory:
    with contextlib.suppress(LockstepError):  # The agent may have spoilt its row.
        return episode.conversation().trajectory
    return Trajectory([])


def _usable(episode: Episode) -> list[Trajectory]:
    usable = []
    for trajectory in episode.trajectories:
        with contextlib.suppress(TypeError, ValueError):
            _check(trajectory, episode)
            usable.append(trajectory)
    return usable


def _as_result(returned: Any) -> AgentResult:
    if isinstance(returned, AgentResult):
        return returned
    if isinstance(returned, Mapping):
        if unknown := returned.keys() - {field.name for field in dataclasses.fields(AgentResult)}:
            raise ValueError(f"a dict may have trajectories, score, stop_reason and metadata, but it has {unknown}")
        return AgentResult(**returned)
    if isinstance(returned, Trajectory | list | tuple):
        return AgentResult([returned] if isinstance(returned, Trajectory) else returned)
    return AgentResult(score=returned)


def _session_of(result: AgentResult, episode: Episode) -> Session:
    given = episode.trajectories if result.trajectories is None else result.trajectories
    trajectories = [given] if isinstance(given, Trajectory) else list(given)
    for trajectory in trajectories:
        _check(trajectory, episode)
    if len({id(each) for each in trajectories}) < len(trajectories):
        raise ValueError("it lists a trajectory twice")
    score = to_json_value(result.score)
    if result.score is not None and not isinstance(score, numbers.Real):
        raise ValueError(f"the score must be a finite number, but is {result.score!r:.80}")
    metadata = _metadata(result, trajectories[-1].metadata if trajectories else None, episode)
    if not trajectories:
        if result.stop_reason is None and raw_stop_reason(metadata) == "unknown":
            metadata["rollout_stop_reason"] = "discarded_by_pipeline"
        return Session(episode.id, [_unanswered(episode)], metadata, discarded=True)
    metadata = episode.malformed_calls.added_to(metadata, episode.generator.responses)
    final, decode = trajectories[-1], episode.tokenizer.decode
    answer, last_reply = (decode(ids, skip_special_tokens=True) for ids in (final.response_ids, _last_turn(final)))
    last_reply = answer if last_reply == answer else last_reply  # One string to store, not two.
    # Copies, as a thread of the agent's may live on, and its metadata may not survive pickling.
    outputs = [dataclasses.replace(each.compacted(), metadata=_plain_dict(each.metadata)) for each in trajectories]
    return Session(episode.id, outputs, metadata, answer, last_reply, None if score is None else float(score))


def _last_turn(trajectory: Trajectory) -> list[int]:
    mask = trajectory.loss_mask
    start = end = trajectory.turn_ends[-1] + 1 if any(mask) else 0
    while start and mask[start - 1]:
        start -= 1
    return trajectory.response_ids[start:end]


def _plain_dict(metadata: Any) -> dict[str, Any]:
    plain = to_json_value(metadata)
    return plain if isinstance(plain, dict) else {} if plain is None else {"value": plain}


def _metadata(result: AgentResult, of_final: Any, episode: Episode) -> dict[str, Any]:
    """The tools' part is read only now, as their `release` may have written to it."""
    of_tools = _plain_dict(episode.tools.shared.metadata)
    reason = {} if result.stop_reason is None else {"rollout_stop_reason": to_json_value(result.stop_reason)}
    metadata = {"rollout_turns": episode.generator.responses, **of_tools}
    metadata |= {**_plain_dict(of_final), **_plain_dict(result.metadata), **reason}
    if extras := reward_extras_of(of_tools):
        metadata["reward_extra_info"] = reward_extras_of(metadata) | extras
    return metadata


def _check(trajectory: Any, episode: Episode) -> None:
    if not isinstance(trajectory, Trajectory):
        raise TypeError(f"{trajectory!r:.80} is not a Trajectory")
    plan = episode.generator.plan
    trajectory.check_lengths()
    check_ids(trajectory.prompt_ids, trajectory.ids, plan.vocabulary_size)
    if not set(mask := trajectory.loss_mask) <= {0, 1}:
        raise ValueError("a mask must be zeros and ones")
    if not all(map(math.isfinite, trajectory.rollout_log_probs or ())):
        raise ValueError("rollout log probabilities must be finite")
    if not all(
        0 <= at < len(mask) and mask[at] and math.isfinite(value) for at, value in trajectory.turn_rewards.items()
    ):
        raise ValueError("a turn reward must be finite, and on a sampled token")
    if any(mask) and len(trajectory.prompt_ids) + trajectory.turn_ends[-1] >= plan.context_length:
        raise ValueError(f"a trajectory has sampled tokens beyond the context of {plan.context_length}")
    if plan.sampling.records_sets and any(mask) and trajectory.top_p_sets is None:
        raise ValueError("replay_top_p is on, but a trajectory has no top-p sets. Grow it with append_generation")
    trajectory.check_top_p_sets()
