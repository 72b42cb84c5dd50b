"""A new engine is one backend in the factory's table, and then serves the policy and reward models alike."""

import asyncio
import contextlib
import dataclasses

import pytest
import torch
import transformers

from configs.roles import roles_of
from reward.models.replicas import Dispatcher, start_reward_models
from reward.plan import RewardPlan
from rollout.engines import factory
from rollout.engines.protocol import FrozenEngine
from tests.support import ranks
from tests.support.command import toy_settings
from tests.support.engines import start_models
from tests.support.in_process import InProcess
from tests.support.inputs import inputs_with
from tests.support.models import load_plain
from tests.support.rewards import row
from tests.support.sessions import config_with
from workers.decoding.requests import Generation, Request, Sampling

PROMPT = [2, 7, 8]


class PlainEngine:
    """Greedy decoding by `transformers`, in the driver."""

    def __init__(self, model, actor):
        self.model, self.actor = model, actor

    def sync_weights(self):
        self.model.load_state_dict(self.actor.shards.call(ranks.weights)[0], strict=False)

    @property
    def clients(self):
        return [self]

    async def generate(self, request):
        log_probs = self.model(torch.tensor([request.prompt_ids])).logits[0, -1].log_softmax(-1)
        return Generation([log_probs.argmax().item()], [log_probs.max().item()], "length")

    async def classify(self, ids):
        return self.model(torch.tensor([ids])).logits[0].tolist()


class PlainBackend:
    def __init__(self):
        self.events = []

    def start_policy(self, model, pool, logs, stack):
        self.events.append("started")
        loaded = load_plain(model.role.model.path)
        return lambda roles, prompt: PlainEngine(loaded, roles.actor)

    def start_frozen(self, model, pool, logs, stack):
        assert model.task == "classifier"
        loaded = load_plain(model.role.model.path, transformers.AutoModelForSequenceClassification)
        wake, sleep = (lambda: self.events.append("woke")), (lambda: self.events.append("slept"))
        return FrozenEngine([PlainEngine(loaded, None)], 1, False, wake, sleep)


class OnePool(InProcess):
    def __init__(self, device, events):
        super().__init__(device)
        self.events = events

    def of(self, shape):
        return self

    def host(self, name, *args):
        self.events.append(f"loaded the {name}")
        return super().host(name, *args)


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.setitem(factory.BACKENDS, "plain", PlainBackend())
    return factory.BACKENDS["plain"]


def on_plain_engine(section):
    return dataclasses.replace(section, rollout=dataclasses.replace(section.rollout, name="plain"))


def test_a_new_engine_starts_before_the_roles_and_follows_the_actor(backend, tiny_model, device, tmp_path):
    config = config_with(toy_settings(tmp_path, tiny_model()))
    config = dataclasses.replace(config, actor_rollout_ref=on_plain_engine(config.actor_rollout_ref))
    roles, engine = start_models(config, inputs_with(config), OnePool(device, backend.events), contextlib.ExitStack())
    assert backend.events[:2] == ["started", "loaded the actor"]

    async def generate():
        return await engine.clients[0].generate(Request(tuple(PROMPT), Sampling(0), 1, 0))

    before = asyncio.run(generate())
    roles.actor.shards.call(ranks.add_noise, ".", 0.2)
    engine.sync_weights()
    moved = load_plain(tiny_model())
    moved.load_state_dict(roles.actor.shards.call(ranks.weights)[0], strict=False)
    expected = moved(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1).max().item()
    assert asyncio.run(generate()).log_probs == pytest.approx([expected]) != before.log_probs


def test_a_new_engine_serves_a_reward_model_and_is_left_asleep(backend, reward_model, device, tmp_path):
    folder = reward_model("decoder")
    config = config_with({"reward.reward_model.enable": True, "reward.reward_model.model_path": folder})
    reward = dataclasses.replace(config.reward, reward_model=on_plain_engine(config.reward.reward_model))
    specs = roles_of(dataclasses.replace(config, reward=reward))
    models = RewardPlan.of(reward, [row()], []).models
    started = start_reward_models(specs, models, lambda _: InProcess(device), tmp_path, contextlib.ExitStack())
    assert backend.events == ["slept"]

    async def classify():
        async with Dispatcher(started["reward.reward_model"].endpoints).lease() as client:
            return await client.classify(PROMPT)

    expected = load_plain(folder, transformers.AutoModelForSequenceClassification)(torch.tensor([PROMPT])).logits[0]
    assert asyncio.run(classify()) == pytest.approx(expected.tolist())
