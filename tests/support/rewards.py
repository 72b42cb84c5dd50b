"""A run's reward side alone, started as the command starts it."""

import asyncio
import contextlib

from configs.checks import check_config
from configs.compose import load_config
from configs.roles import roles_of
from configs.user_code import UserCode
from reward.models.replicas import start_reward_models
from reward.plan import RewardPlan
from reward.pool import ScorerPool
from reward.rewards import Rewards, check_models_are_used
from reward.score import Sample
from reward.scoring import Moment
from rollout.prompts import Row
from rollout.trajectory import Session, SessionId, Trajectory
from tests.support.sessions import overrides
from trainer.collection.scoring import SessionScorer
from workers.cluster.sites import Sites
from workers.cluster.waiting import plain_errors

BASE = {"model.path": "unused", "data.train_files": "unused.jsonl", "trainer.precision": "fp32"}


def row(prompt="hi", source="toy", truth="7", **extra_info):
    return Row(f"row {prompt}", [{"role": "user", "content": prompt}], source, truth, extra_info)


def session(text, index=0, uid="a", **fields):
    """Its tokens are its bytes."""
    fields.setdefault("messages", [{"role": "assistant", "content": text}])
    trajectory = Trajectory([0], list(text.encode(errors="replace")))
    return Session(SessionId(uid, index), [trajectory], {"stop_reason": "completed"}, text, text, **fields)


def checked_config(settings, *yaml):
    config = load_config(overrides({**BASE, **settings}), *yaml)
    check_config(config)
    return config


class Scorers:
    def __init__(self, config, pool, folder, stack, rows=(), continues_prompt=False, code=None):
        plan = RewardPlan.of(config.reward, rows or [row()], [])
        functions = ScorerPool(config.reward, plan.functions, Sites(code=code or UserCode.given()))
        functions.prepare()
        check_models_are_used(plan, functions)
        self.replicas = start_reward_models(roles_of(config), plan.models, lambda _: pool, folder, stack)
        self.rewards = Rewards(plan, functions, self.replicas, continues_prompt)
        self.scorer = SessionScorer(self.rewards, config.actor_rollout_ref.rollout.agent)
        self.plan, self.pool = plan, functions
        self.runner, self.times_freed = stack.enter_context(asyncio.Runner()), 0

    def free_devices(self):
        self.times_freed += 1

    def begin(self, responses, own_row=None):
        own_row, moment = own_row or row(), Moment(1, False)
        group = []
        for index, text in enumerate(responses):
            sample = Sample(own_row.data_source, text, own_row.ground_truth, dict(own_row.extra_info))
            group.append(self.rewards.scoring_of(own_row, session(text, index), sample, moment))

        async def run():
            await asyncio.gather(*map(self.rewards.begin, group), self.rewards.begin_group(group))

        self.runner.run(run())
        return group

    def score_groups(self, groups, moment=None):
        """Each group is a row, and its sessions or their texts."""
        pairs = [
            [
                (own, session(each, index, str(uid)) if isinstance(each, str) else each)
                for index, each in enumerate(group)
            ]
            for uid, (own, group) in enumerate(groups)
        ]
        return [scored.score for scored in self.runner.run(self.scorer.score_groups(pairs, moment or Moment(1, False)))]

    def score(self, responses, own_row=None):
        with plain_errors("the test"):
            return self.runner.run(self.rewards.finish([self.begin(responses, own_row)], self.free_devices))


@contextlib.contextmanager
def scorers(config, pool=None, folder=None, **options):
    with contextlib.ExitStack() as stack:
        yield Scorers(config, pool, folder, stack, **options)
