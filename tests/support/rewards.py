"""A run's reward side alone, started as the command starts it."""

import asyncio
import contextlib

from configs.checks import check_config
from configs.compose import load_config
from configs.roles import roles_of
from reward.models.replicas import start_reward_models
from reward.plan import RewardPlan
from reward.pool import ScorerPool
from reward.rewards import Rewards, check_models_are_used
from reward.score import Sample
from rollout.prompts import Row
from tests.support.sessions import overrides
from workers.cluster.sites import Sites
from workers.cluster.waiting import plain_errors

BASE = {"model.path": "unused", "data.train_files": "unused.jsonl", "trainer.precision": "fp32"}


def row(prompt="hi", source="toy", truth="7", **extra_info):
    return Row(f"row {prompt}", [{"role": "user", "content": prompt}], source, truth, extra_info)


def checked_config(settings, *yaml):
    config = load_config(overrides({**BASE, **settings}), *yaml)
    check_config(config)
    return config


class Scorers:
    def __init__(self, config, pool, folder, stack, rows=(), continues_prompt=False):
        plan = RewardPlan.of(config.reward, rows or [row()], [])
        functions = ScorerPool(config.reward, plan.functions, Sites())
        functions.prepare()
        check_models_are_used(plan, functions)
        self.replicas = start_reward_models(roles_of(config), plan.models, lambda _: pool, folder, stack)
        self.rewards = Rewards(plan, functions, self.replicas, continues_prompt)
        self.runner, self.times_freed = stack.enter_context(asyncio.Runner()), 0

    def free_devices(self):
        self.times_freed += 1

    def begin(self, responses, own_row=None):
        own_row = own_row or row()
        samples = [
            Sample(own_row.data_source, text, own_row.ground_truth, dict(own_row.extra_info)) for text in responses
        ]

        async def run():
            return await asyncio.gather(*(self.rewards.begin(own_row, each, 1, False) for each in samples))

        return self.runner.run(run())

    def score(self, responses, own_row=None):
        with plain_errors("the test"):
            return self.runner.run(self.rewards.finish(self.begin(responses, own_row), self.free_devices))


@contextlib.contextmanager
def scorers(config, pool=None, folder=None, **options):
    with contextlib.ExitStack() as stack:
        yield Scorers(config, pool, folder, stack, **options)
