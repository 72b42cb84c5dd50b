"""verl's `server_manager`, on one session's generator."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field

from configs.errors import LockstepError
from rollout.agents.episode import Episode
from rollout.readings import Reading
from rollout.trajectory import Trajectory
from trainer.verl_adapter.media import listed, refuse_media
from workers.decoding.requests import Sampling

_DISTRIBUTION: dict[str, tuple[Callable[[Any], bool], str]] = {
    "temperature": (lambda value: 0 <= value < math.inf, "at least 0"),
    "top_p": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "top_k": (lambda value: isinstance(value, int) and value >= -1, "a whole number from -1"),
    "repetition_penalty": (lambda value: 0 < value < math.inf, "above 0"),
}
_ACTING = [*_DISTRIBUTION, "max_tokens", "max_new_tokens", "stop", "stop_token_ids", "ignore_eos", "logprobs"]
# These shape the engine's text, and only ids come back.
_ABOUT_TEXT = {
    "detokenize",
    "include_stop_str_in_output",
    "no_stop_trim",
    "skip_special_tokens",
    "spaces_between_special_tokens",
}
_OFF_VALUES = {"n": 1, "presence_penalty": 0, "frequency_penalty": 0, "min_p": 0, "min_tokens": 0, "min_new_tokens": 0}


class TokenOutput(BaseModel):
    token_ids: list[int]
    log_probs: list[float] | None = None
    routed_experts: Any = None
    stop_reason: str | None = None
    num_preempted: int | None = None
    extra_fields: dict[str, Any] = Field(default_factory=dict)


@dataclass(frozen=True)
class Exchange:
    """One request and its reply."""

    trajectory: Trajectory
    departure: str | None  # How it was sampled, if the update would be wrong for its tokens.


class AsyncLLMServerManager:
    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self.exchanges: list[Exchange] = []

    async def generate(
        self,
        request_id: Any,
        *,
        prompt_ids: Sequence[int],
        sampling_params: Mapping[str, Any],
        image_data: Any = None,
        video_data: Any = None,
        audio_data: Any = None,
        mm_processor_kwargs: Any = None,
    ) -> TokenOutput:
        """A session stays on one replica, whatever `request_id` is."""
        refuse_media("server_manager.generate", video_data=video_data, audio_data=audio_data)
        given = {name: value for name, value in sampling_params.items() if value is not None}
        sampling = _sampling(self._episode.generator.plan.sampling, given)
        stop = given.get("stop", ())
        departure = self._departure(sampling)
        if departure:
            sampling = dataclasses.replace(sampling, records_sets=False)
        earlier = readings_of(self.exchanges)  # The engine need not send them again.
        ids = [int(token) for token in prompt_ids]
        trajectory = Trajectory(ids, rollout_log_probs=[], readings=earlier, images=listed(image_data))
        max_tokens = given.get("max_tokens", given.get("max_new_tokens"))
        stops = [stop] if isinstance(stop, str) else list(stop)
        generation = await self._episode.generator.extend(trajectory, [], max_tokens, stops, sampling)
        self._episode.transcript.note_reply(generation.token_ids)
        trajectory.readings = trajectory.readings[len(earlier) :]
        self.exchanges.append(Exchange(trajectory, departure))
        return TokenOutput(
            token_ids=list(generation.token_ids),
            log_probs=None if given.get("logprobs") is False else list(generation.log_probs),
            stop_reason="aborted" if generation.finish_reason == "abort" else "completed",
        )

    def _departure(self, sampling: Sampling) -> str | None:
        """The trainer's log-probs follow the run's temperature, and its top-k and top-p only if it replays them."""
        plan = self._episode.generator.plan
        if plan.validating:
            return None
        replays = self._episode.config.actor_rollout_ref.rollout.replay_top_p
        assumed = ("temperature", "top_k", "top_p") if replays else ("temperature",)
        for name in assumed:
            asked = getattr(sampling, name)
            ours = getattr(plan.sampling, name)
            if asked != ours:
                return f"{name}={asked:g}, but the update assumes actor_rollout_ref.rollout.{name}={ours:g}"
        return None


def readings_of(exchanges: Sequence[Exchange]) -> tuple[Reading, ...]:
    return tuple(itertools.chain.from_iterable(exchange.trajectory.readings for exchange in exchanges))


def default_sampling_params(sampling: Sampling) -> dict[str, Any]:
    return {name: getattr(sampling, name) for name in _DISTRIBUTION} | {"logprobs": True}


def _sampling(of_run: Sampling, given: Mapping[str, Any]) -> Sampling:
    for name, value in given.items():
        if name not in _ACTING and name not in _ABOUT_TEXT and _OFF_VALUES.get(name) != value:
            raise LockstepError(
                f"sampling_params has {name}={value!r:.80}, which is not built. Leave it out. "
                f"These act: {', '.join(_ACTING)}."
            )
        if name in _DISTRIBUTION:
            is_valid, wanted = _DISTRIBUTION[name]
            if not is_valid(value):
                raise LockstepError(f"sampling_params has {name}={value!r}, but it must be {wanted}.")
    stop_ids = () if given.get("ignore_eos") else of_run.stop_ids
    stop_ids += tuple(int(token) for token in given.get("stop_token_ids", ()))
    changed = {name: given[name] for name in _DISTRIBUTION if name in given}
    return dataclasses.replace(of_run, stop_ids=stop_ids, **changed)
