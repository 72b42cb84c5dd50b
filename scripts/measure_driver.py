"""The driver's time and peak memory for one GRPO step on synthetic responses of 2,000 tokens with their prompts.

The driver's own code runs: unpacking sessions, advantages, planning for 64 ranks, serialising their work, and metrics.
The ranks are left out, and zeros stand in for their results.
"""

import argparse
import pickle
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from configs.compose import load_config
from configs.roles import roles_of
from reward.score import Score
from rollout.prompts import Row
from rollout.trajectory import Session, SessionId, Trajectory
from trainer.collection.metrics.sessions import session_metrics
from trainer.collection.scored import ScoredSession
from trainer.learning.learner import Learner, LearnerState
from workers.model.fast_paths import FastPaths
from workers.model.flops import Cost
from workers.parallel.dims import ParallelDims
from workers.roles.handles import TrainedRole
from workers.roles.roster import Roles
from workers.tokens.columns import ENTROPY, LOG_PROBS, Columns
from workers.training.shard import RankReport

PROMPT = 200  # Tokens.
RESPONSE = 1800
SAMPLES = 8
RANKS = 64


class Ranks:
    name = "actor"
    size = RANKS
    peak_rate = 1.0

    def call(self, function: Callable[..., Any]) -> list[Any]:
        return [FastPaths(True, True) if function.__name__ == "fast_paths" else {}]


class RoleWithoutRanks(TrainedRole):
    def _on_data_ranks(self, function: Callable[..., RankReport], work: Sequence[Any], *args: Any) -> list[RankReport]:
        pickle.dumps(work, protocol=5)
        reports = []
        for micro_batches in work:
            log_probs, entropy = np.zeros((2, sum(batch.num_actions for batch in micro_batches)), np.float32)
            reports.append(RankReport(Columns({LOG_PROBS: log_probs, ENTROPY: entropy}), grad_norm=1.0))
        return reports


def sessions(count: int) -> Iterator[ScoredSession]:
    """Each is unpickled, as if an agent process had sent it."""
    rng = np.random.default_rng(0)
    row = Row("synthetic", [], "synthetic", None, {})
    prompt = rng.integers(50_000, size=PROMPT).tolist()
    responses = rng.integers(50_000, size=(SAMPLES, RESPONSE))
    outputs = [Trajectory(prompt, ids.tolist(), None, [-1.0] * RESPONSE).compacted() for ids in responses]
    sent = [pickle.dumps(([output], "word" * RESPONSE)) for output in outputs]
    for index in range(count):
        trajectories, text = pickle.loads(sent[index % SAMPLES])
        session = Session(SessionId(str(index // SAMPLES), index % SAMPLES), trajectories, {}, text, text)
        yield ScoredSession(row, session, Score(rng.random()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trajectories", type=int)
    count = parser.parse_args().trajectories
    config = load_config(["algorithm.adv_estimator=grpo"])
    [spec] = roles_of(config)
    actor = RoleWithoutRanks(spec, cast(Any, Ranks()), cast(Any, Ranks()), ParallelDims(spec.layout, RANKS))
    actor.cost = Cost(0.0, 0.0, 0.0)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    started = time.process_time()
    collected = list(sessions(count))
    session_metrics(collected, PROMPT, RESPONSE)
    sections = config.algorithm, config.actor_rollout_ref, config.critic
    Learner(*sections, Roles([actor]), LearnerState(0.0), total_steps=1).learn(collected, step=1)
    gibibytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**20
    print(f"{count} trajectories: {time.process_time() - started:.1f} CPU-seconds, {gibibytes:.2f} GiB")


if __name__ == "__main__":
    main()
