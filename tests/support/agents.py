"""Runs one session in this process."""

import asyncio
import copy
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from configs.schema import MultiTurnConfig, SandboxFusionConfig
from rollout.agents.catalog import Agent
from rollout.agents.episode import Episode
from rollout.agents.gateway import Gateway
from rollout.agents.generation import GenerationPlan, Generator
from rollout.agents.session import run_session
from rollout.prompts import PromptFormat, PromptRenderer, Row
from rollout.tools.toolbox import Toolbox
from rollout.trajectory import SessionId
from workers.decoding.requests import Generation, Sampling
from workers.sandbox.choose import open_sandbox

ROW = Row("the row", [{"role": "user", "content": "hi"}], "toy", "7", {})
CHATML = ["<|im_end|>", "<|im_start|>", "<|endoftext|>"]


def chat_templates():
    """The folder of real models' templates in TRL's package."""
    trl = pytest.importorskip("trl", reason="needs TRL, which `scripts/setup dev` installs")
    return Path(trl.__file__).with_name("chat_templates")


def byte_tokenizer(template="qwen2_5", specials=CHATML):
    """One token per byte, with a real model's chat template. The first special token ends a turn."""
    path = chat_templates() / f"{template}.jinja"
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)} | {"ok": 256}, [("o", "k")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=specials[0], bos_token="<s>")
    tokenizer.add_tokens(specials, special_tokens=True)
    tokenizer.chat_template = path.read_text()
    return tokenizer


class Puppet:
    """Stands in for the model where a test chooses its words, such as a broken call. It spells them by bytes."""

    def __init__(self, tokenizer, *replies):
        self.tokenizer, self.replies, self.requests, self.unsaid = tokenizer, list(replies), [], []

    async def generate(self, request):
        self.requests.append(request)
        if not (self.unsaid and request.prompt_ids == self.said):
            if isinstance(reply := self.replies.pop(0), Exception):
                raise reply
            spelt = [token for letter in reply for token in self.tokenizer.encode(letter)]
            self.unsaid = [*spelt, self.tokenizer.eos_token_id]
        ids, self.unsaid = self.unsaid[: request.max_new_tokens], self.unsaid[request.max_new_tokens :]
        self.said = (*request.prompt_ids, *ids)
        return Generation(ids, [-1.0] * len(ids), "length" if self.unsaid else "stop")

    async def stream(self, request, on_tokens):
        generation = await self.generate(request)
        for token in generation.token_ids:
            on_tokens([token])
            for _ in range(3):  # Its listener gets to send each.
                await asyncio.sleep(0)
        return generation


async def run_agent(
    agent,
    engine,
    tokenizer,
    tools=None,
    row=ROW,
    timeout=120,
    gateway=None,
    slots=None,
    session_id=0,
    response_length=2000,
    context_length=6000,
    max_turn_tokens=None,
    pictures=None,
    **limits,
):
    limits, session, row = MultiTurnConfig(**limits), SessionId("uid", session_id), copy.deepcopy(row)
    plan = GenerationPlan(
        1, Sampling(stop_ids=(tokenizer.eos_token_id,)), response_length, context_length, 0, False, len(tokenizer)
    )
    renderer = PromptRenderer(
        tokenizer, PromptFormat(context_length, "error", {}, len(tokenizer), "the limit", pictures)
    )
    toolbox = Toolbox(tools or {}, row, limits, slots or {}, open_sandbox(SandboxFusionConfig()), renderer.format)
    generator = Generator(engine, tokenizer, plan, session, 0, True, max_turn_tokens, renderer.format)
    episode = Episode(row, session, toolbox, limits, renderer, generator, gateway and gateway.open)
    try:
        return await run_session(Agent(agent, {}), episode, timeout)
    finally:
        gateway and gateway.close(episode)


def play(agent, *replies, tokenizer=None, **options):
    tokenizer = options["pictures"].tokenizer if "pictures" in options else tokenizer or byte_tokenizer()
    return asyncio.run(run_agent(agent, Puppet(tokenizer, *replies), tokenizer, **options))


def play_command(agent, *replies, **options):
    async def run():
        gateway, tokenizer = Gateway(), byte_tokenizer()
        await gateway.start("127.0.0.1", "127.0.0.1")
        return await run_agent(agent, Puppet(tokenizer, *replies), tokenizer, gateway=gateway, **options)

    return asyncio.run(run())


def pieces(trajectory, tokenizer=None):
    """The response's text, as alternating sampled and unsampled runs."""
    tokenizer, runs = tokenizer or byte_tokenizer(), []
    for index, token in enumerate(trajectory.response_ids):
        if index == 0 or trajectory.loss_mask[index] != trajectory.loss_mask[index - 1]:
            runs.append([])
        runs[-1].append(token)
    return [tokenizer.decode(run) for run in runs]
