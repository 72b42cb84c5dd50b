"""The work that is timed: its prompts and its settings."""

import argparse
import itertools
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from configs.sections import ACTOR, MODEL, ROLLOUT
from trainer.data.reading.files import read_records
from trainer.prepare.gsm8k import INSTRUCTION
from trainer.prepare.rows import asking, row_of, write_rows

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# A picture becomes two tiles and a small copy. At the model's own size, TRL would take an hour a step on a CPU.
PICTURE_SIZE = (1024, 512)
PROCESSOR_OPTIONS = {"size": {"longest_edge": 1024}}
SAMPLES = 8
NEW_TOKENS = 128
USER_CODE = "pkg://scripts.benchmarking.user_code"
WORDS = "the a of and to in is it for on with as at by how many each more than cost day week buys sells has".split()  # noqa: SIM905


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

    def vision_settings(self, prompts: int) -> dict[str, Any]:
        """Each prompt is a picture of its own and a short question."""
        settings = self.settings(prompts)
        path = self.folder / "pictures.jsonl"
        draws = random.Random(0)
        with path.open("w") as file:
            for index in range(settings["data.train_batch_size"] * settings["trainer.total_training_steps"]):
                picture = self.folder / f"picture-{index}.png"
                Image.frombytes("RGB", (32, 16), draws.randbytes(32 * 16 * 3)).resize(PICTURE_SIZE).save(picture)
                parts = [{"type": "image"}, {"type": "text", "text": "Describe the picture, and count its spots."}]
                row = row_of("digits", [{"role": "user", "content": parts}], "")
                print(json.dumps(row | {"images": [str(picture)]}), file=file)
        side = PROCESSOR_OPTIONS["size"]["longest_edge"]
        return settings | {"data.train_files": path, "data.mm_processor_kwargs.size.longest_edge": side}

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
        (" ".join(draws.choices(WORDS, k=62)), " ".join(draws.choices(WORDS, k=85))) for _ in range(5000)
    )
