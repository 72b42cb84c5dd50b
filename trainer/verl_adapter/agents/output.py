"""What a verl loop returns, and the session that is made of it."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel, Field

from configs.errors import LockstepError
from configs.sections import AGENT
from rollout.agents.episode import AgentResult, Episode
from rollout.trajectory import Span, Trajectory
from trainer.verl_adapter.agents.server import Exchange, readings_of
from trainer.verl_adapter.media import listed, refuse_media


class AgentLoopMetrics(BaseModel):
    generate_sequences: float = 0.0
    tool_calls: float = 0.0
    compute_score: float = 0.0
    num_preempted: int = -1


class AgentLoopOutput(BaseModel):
    prompt_ids: list[int]
    response_ids: list[int]
    response_mask: list[int]
    response_logprobs: list[float] | None = None
    routed_experts: Any = None
    multi_modal_data: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    reward_score: float | None = None
    num_turns: int = 0
    metrics: AgentLoopMetrics
    extra_fields: dict[str, Any] = Field(default_factory=dict)


def result_of(returned: Any, exchanges: Sequence[Exchange], episode: Episode) -> AgentResult:
    """The last output gives the session its score and its metadata."""
    outputs = list(returned) if isinstance(returned, list | tuple) else [returned]
    if not all(isinstance(output, AgentLoopOutput) for output in outputs):
        raise LockstepError(f"`run` must return an AgentLoopOutput or a list of them, but returned {returned!r:.80}.")
    if not outputs:
        return AgentResult([])
    trajectories = [_trajectory(output, exchanges, episode) for output in outputs]
    final = outputs[-1]
    _add_turn_rewards(trajectories[-1], episode)
    turns = {"dialogue_turns": final.num_turns} if final.num_turns else {}
    return AgentResult(trajectories, final.reward_score, metadata=turns)


def outputs_so_far(exchanges: Sequence[Exchange], response_length: int) -> list[AgentLoopOutput]:
    """For a loop that was cut short. A request that extends an earlier exchange continues its output."""
    joined: list[Trajectory] = []
    for turn in _trainable_turns(exchanges):
        earlier = next((each for each in reversed(joined) if _leads_to(each, turn)), None)
        grown = earlier or Trajectory(turn.prompt_ids)
        grown.images = turn.images
        grown.append_response_tokens(turn.prompt_ids[len(grown.ids) :], trainable=False)
        grown.append_response_tokens(turn.response_ids, turn.rollout_log_probs)
        joined = [each for each in joined if each is not grown]
        joined.append(grown)
    return [
        AgentLoopOutput(
            prompt_ids=each.prompt_ids,
            response_ids=each.response_ids[:response_length],
            response_mask=each.loss_mask[:response_length],
            response_logprobs=(each.rollout_log_probs or [])[:response_length],
            multi_modal_data={"images": each.images},
            metrics=AgentLoopMetrics(),
        )
        for each in joined
    ]


def _leads_to(earlier: Trajectory, turn: Trajectory) -> bool:
    has_its_images = turn.images[: len(earlier.images)] == earlier.images
    return has_its_images and turn.prompt_ids[: len(earlier.ids)] == earlier.ids


def _trainable_turns(exchanges: Sequence[Exchange]) -> list[Trajectory]:
    return [exchange.trajectory for exchange in exchanges if not exchange.departure]


def _trajectory(output: AgentLoopOutput, exchanges: Sequence[Exchange], episode: Episode) -> Trajectory:
    media = dict(output.multi_modal_data or {})
    images = [*listed(media.pop("images", None)), *listed(media.pop("image", None))]
    refuse_media("AgentLoopOutput.multi_modal_data", **media)
    # A loop may have changed the lists since the output was checked.
    prompt = [int(token) for token in output.prompt_ids]
    response = [int(token) for token in output.response_ids]
    mask = [int(value) for value in output.response_mask]
    log_probs = [] if output.response_logprobs is None else [float(value) for value in output.response_logprobs]
    trajectory = Trajectory(prompt, response, mask, log_probs or None, dict(output.extra_fields), images=images)
    turns = _trainable_turns(exchanges)
    departures = [exchange.departure for exchange in exchanges if exchange.departure]
    if departures and not _trains_only_on(turns, trajectory):
        raise LockstepError(
            f"The loop sampled with {departures[0]}. Set that key instead, or give those tokens mask 0."
        )
    if episode.generator.plan.sampling.records_sets and not _trains_only_on(turns, trajectory):
        raise LockstepError(
            "actor_rollout_ref.rollout.replay_top_p is on, but the output has tokens of mask 1 that were not "
            "sampled after the tokens before them. Keep the ids that server_manager.generate returns."
        )
    trajectory.spans = tuple(_spans(turns, trajectory))
    trajectory.readings = readings_of(exchanges)
    return trajectory


def _trains_only_on(turns: Sequence[Trajectory], output: Trajectory) -> bool:
    sampled: set[int] = set()
    for turn in turns:
        sampled.update(_sampled_places(turn, output))
    return all(place in sampled for place, trained in enumerate(output.loss_mask) if trained)


def _sampled_places(turn: Trajectory, output: Trajectory) -> range:
    """The places of the output's response whose tokens this turn sampled there. Those in its prompt are negative."""
    ids = output.ids
    if ids[: len(turn.prompt_ids)] != turn.prompt_ids:
        return range(0)
    count = 0
    for token, sampled in zip(ids[len(turn.prompt_ids) :], turn.response_ids, strict=False):
        if token != sampled:
            break
        count += 1
    start = len(turn.prompt_ids) - len(output.prompt_ids)
    return range(start, start + count)


def _spans(turns: Sequence[Trajectory], output: Trajectory) -> Iterator[Span]:
    """What the engine recorded for the part of each turn that the output has."""
    for turn in turns:
        for span in turn.spans:  # A turn is one generation.
            if places := _sampled_places(turn, output):
                yield Span(places.stop, span.columns.without_last(span.end - len(places)))


def _add_turn_rewards(final: Trajectory, episode: Episode) -> None:
    use = episode.config.actor_rollout_ref.rollout.agent.turn_rewards
    if use in ("auto", "ignore"):  # With auto, the driver finds them in the metadata.
        return
    rewards = []
    for name in ("tool_rewards", "turn_scores"):
        rewards += [each for each in final.metadata.get(name) or () if each]
    if rewards and use == "token":
        raise LockstepError(
            f"{AGENT}.turn_rewards is token, but an AgentLoopOutput does not say which turn earned a reward. "
            "Set it to score."
        )
    if rewards:
        final.add_turn_reward(sum(rewards))
