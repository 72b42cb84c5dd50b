"""Prepares the calculator recipes: products of 3-digit and 2-digit numbers, and a model that knows the call format.

SmolLM2-135M-Instruct never writes a valid call by chance, so a short supervised warm-up shows it one in three examples
out of eight. In the others the answer comes at once. Learning that the calculator pays is left to the RL run.
"""

import itertools
import json
import random
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainer.prepare.rows import write_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You may use the calculator."
ROWS = {"test": 48, "train": 2000}
STEPS = 24
BATCH = 8
WITH_TOOL = 3  # Of a batch's examples.
RATE = 2e-4


def prompt(a: int, b: int) -> list[dict[str, str]]:
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"What is {a} * {b}?"}]


def example(tokenizer: Any, a: int, b: int, with_tool: bool) -> dict[str, list[int]]:
    call = json.dumps({"name": "calculator", "arguments": {"expression": f"{a} * {b}"}})
    exchange = [("assistant", f"<tool_call>{call}</tool_call>"), ("tool", str(a * b))] if with_tool else []
    messages = prompt(a, b)
    ids: list[int] = []
    labels: list[int] = []
    for role, content in [*exchange, ("assistant", f"It is {a * b}.")]:
        if role == "assistant":
            before = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            words = [*tokenizer.encode(content), tokenizer.eos_token_id]
            ids = before + words
            labels = labels + [-100] * (len(before) - len(labels)) + words
        messages.append({"role": role, "content": content})
    return {"input_ids": ids, "labels": labels}


def warm_up(pairs: list[tuple[int, int]], folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, STEPS)
    for step in range(STEPS):
        own = pairs[step * BATCH : (step + 1) * BATCH]
        examples = [example(tokenizer, a, b, index < WITH_TOOL) for index, (a, b) in enumerate(own)]
        for part in (examples[:WITH_TOOL], examples[WITH_TOOL:]):  # The examples of a part are equally long.
            ids = torch.tensor([each["input_ids"] for each in part])
            labels = torch.tensor([each["labels"] for each in part])
            # Every token weighs the same, or the choice of the first one would be skewed towards the short examples.
            loss = model(input_ids=ids, labels=labels, num_items_in_batch=torch.tensor(BATCH * 20)).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        print(f"Warm-up step {step + 1} of {STEPS}", flush=True)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def make(folder: Path) -> None:
    pairs = list(itertools.product(range(320, 1000), range(32, 100)))  # Every product has five digits.
    random.Random(0).shuffle(pairs)
    for name, count in ROWS.items():
        own, pairs = pairs[:count], pairs[count:]
        write_rows(folder / f"{name}.jsonl", "products", [(prompt(a, b), str(a * b)) for a, b in own])
    warm_up(pairs, folder / "model")
