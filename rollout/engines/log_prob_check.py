"""Shows that an engine's replicas compute the actor's model, by comparing their log-probs with the actor's."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from configs.errors import LockstepError
from configs.schema import RolloutConfig
from configs.sections import ACTOR, ROLLOUT
from rollout.engines.protocol import Engine
from workers.decoding.requests import Generation, Request, Sampling
from workers.media.refs import Media
from workers.roles.handles import TrainedRole
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import LOG_PROBS, blank
from workers.tokens.routes import ROUTES

logger = logging.getLogger("lockstep")

# The first sync shows a replica that differs from the actor. The second shows one that does not follow it.
CHECKED_SYNCS = 2
_PROBES, _PROBE_TOKENS = 8, 16


class Probe(NamedTuple):
    """A prompt of the run's."""

    ids: Sequence[int]
    media: Media = ()
    banned_ids: tuple[int, ...] = ()


class LogProbCheck:
    """The engine has every replica answer `requests`, and hands the replies to `verify`."""

    def __init__(self, actor: TrainedRole, config: RolloutConfig, probe: Probe, context_length: int) -> None:
        self._actor = actor
        self._actor_offloads = actor.spec.sharding.param_offload
        self._config = config
        self._media = probe.media
        self._prompt = tuple(probe.ids if probe.media else probe.ids[: max(1, context_length - _PROBE_TOKENS)])
        length = min(_PROBE_TOKENS, context_length - len(self._prompt))
        self._records_routes = actor.spec.routing_replay == "R3"
        # Without top-k or top-p, all engines' log-probs mean what the actor's do.
        sampling = Sampling(
            config.log_prob_temperature, records_routes=self._records_routes, banned_ids=probe.banned_ids
        )
        self.requests = [
            Request(self._prompt, sampling, length, seed, sample=seed, media=self._media) for seed in range(_PROBES)
        ]

    def verify(self, engine: Engine, sync: int, replies: Mapping[str, Sequence[Generation]], advice: str) -> None:
        """`replies` are by the replica's name, and `advice` is for the user if one differs."""
        if self._records_routes:
            self._require_routes(replies)
        if self._actor_offloads:  # Such an actor may not fit beside the engine.
            engine.sleep()
        gaps = self._mean_gaps(list(replies.values()))
        worst = int(np.argmax(gaps))
        limit = self._config.max_log_prob_gap
        if not gaps[worst] <= limit:
            raise LockstepError(
                f"After weight sync {sync}, the log-probs of {list(replies)[worst]} differ from the actor's by "
                f"{gaps[worst]:.3g} on average, so it does not compute the actor's model. {advice} If quantization or "
                f"precision explains the gap, raise {ROLLOUT}.max_log_prob_gap (now {limit:g})."
            )
        engine.wake()
        logger.info("After weight sync %d, engine and actor log-probs differ by %.2g.", sync, gaps[worst])

    def _require_routes(self, replies: Mapping[str, Sequence[Generation]]) -> None:
        """A server's kernel may pass its recorder by. The actor would then route that layer by itself."""
        for name, own in replies.items():
            highest = np.concatenate([reply.columns[ROUTES] for reply in own]).max(axis=(0, 2))
            missing = [layer for layer in self._actor.expert_layers if highest[layer] < 0]
            if missing:
                raise LockstepError(
                    f"The {name} records no routes for layer {missing[0]} of this model. Choose another of its "
                    f"kernels for experts in {ROLLOUT}.engine_kwargs, or set {ACTOR}.router_replay.mode=R2."
                )

    def _mean_gaps(self, by_replica: Sequence[Sequence[Generation]]) -> list[float]:
        replies = list(itertools.chain.from_iterable(by_replica))
        responses = [reply.token_ids for reply in replies]
        masks = [[1] * len(ids) for ids in responses]
        count = len(replies)
        batch = TokenBatch.of([self._prompt] * count, responses, masks, [0] * count, [self._media] * count)
        if self._records_routes:  # Wrong routes then show as a gap too.
            routes = [reply.columns[ROUTES] for reply in replies]
            with_last_token = [np.concatenate([own, blank(own, 1)]) for own in routes]
            batch = batch.with_columns({ROUTES: np.concatenate(with_last_token)})
        actors = self._actor.output(LOG_PROBS, batch, self._config.pass_limits)
        differences = np.abs(actors - np.concatenate([reply.log_probs for reply in replies]))
        return [float(part.mean()) for part in np.split(differences, batch.action_offsets[_PROBES:-1:_PROBES])]
