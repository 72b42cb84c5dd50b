"""The work that is timed: prompts, the reward, the scripted agent, and a model that needs no download."""

import argparse
import itertools
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from configs.sections import ACTOR, MODEL, ROLLOUT
from trainer.data.reading.files import read_records
from trainer.prepare.gsm8k import INSTRUCTION
from trainer.prepare.rows import asking, write_rows

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES = 8
NEW_TOKENS = 128
USER_CODE = "pkg://scripts.benchmarking.user_code"
_WORDS = "the a of and to in is it for on with as at by how many each more than cost day week buys sells has".split()  # noqa: SIM905


@dataclass(frozen=True)
class Bench:
    folder: Path
    model: str
    device: str
    precision: str
    options: argparse.Namespace

    def write_prompts(self, count: int, examples: int) -> Path:
        problems = iter(_problems(self.options.gsm8k))
        rows = []
        for _ in range(count):
            worked = "".join(f"Question: {q}\nAnswer: {a}\n\n" for q, a in itertools.islice(problems, examples))
            rows.append((asking(f"{worked}{next(problems)[0]} {INSTRUCTION}"), ""))
        path = self.folder / f"prompts-{count}-{examples}.jsonl"
        write_rows(path, "digits", rows)
        return path

    def settings(self, prompts: int, examples: int = 0) -> dict[str, Any]:
        """Lockstep's, for one update per step."""
        prompts = prompts * self.options.prompts
        steps = self.options.steps + 1
        return {
            f"{MODEL}.path": self.model,
            f"{MODEL}.enable_gradient_checkpointing": False,
            f"{ACTOR}.ppo_mini_batch_size": prompts,
            f"{ACTOR}.ppo_max_token_len_per_gpu": self.token_budget,
            f"{ACTOR}.skip_zero_advantage": False,
            f"{ROLLOUT}.n": SAMPLES,
            f"{ROLLOUT}.ignore_eos": True,
            "algorithm.adv_estimator": "grpo",
            "data.train_files": self.write_prompts(prompts * steps, examples),
            "data.train_batch_size": prompts,
            "data.shuffle": False,
            "data.max_prompt_length": 2048,
            "data.max_response_length": NEW_TOKENS,
            "reward.custom_reward_function.path": USER_CODE,
            "trainer.device": self.device,
            "trainer.n_gpus_per_node": 1,
            "trainer.precision": self.precision,
            "trainer.total_training_steps": steps,
        }

    @property
    def token_budget(self) -> int:
        return 16384 if self.device == "cuda" else 2048


def _problems(gsm8k: str | None) -> "itertools.cycle[tuple[str, str]]":
    if gsm8k:
        return itertools.cycle(
            (each.columns["question"], each.columns["answer"]) for each in read_records(gsm8k, "--gsm8k")
        )
    draws = random.Random(0)
    return itertools.cycle(
        (" ".join(draws.choices(_WORDS, k=62)), " ".join(draws.choices(_WORDS, k=85))) for _ in range(5000)
    )


def save_random_model(folder: Path, **sizes: int) -> str:
    """Qwen2.5-1.5B's shape. Its tokenizer has one token per word, and half of its made-up words are numbers."""
    shape: dict[str, Any] = {
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 28,
        "vocab_size": 151936,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        **sizes,
    }
    words = ["<end>", "<unknown>", *_WORDS]
    words += [str(index) if index % 2 else f"word{index}" for index in range(len(words), shape["vocab_size"])]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unknown>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    # As a Llama, which differs only by three biases per layer: a Qwen2 config would bring Qwen2's tokenizer class.
    config = transformers.LlamaConfig(**shape, max_position_embeddings=8192, tie_word_embeddings=True, eos_token_id=0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)
