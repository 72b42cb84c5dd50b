"""What the run should have computed, from plain fp32 `transformers` code on the CPU."""

import json
import warnings
from collections.abc import Sequence

import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import Tensor

from trainer.doctor.checks.training.task import DUMP_FOLDER, MODEL_FOLDER, RUN_FOLDER, SAMPLES


def first_model() -> transformers.PreTrainedModel:
    """As it was before any update."""
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL_FOLDER, dtype=torch.float32)


def log_probs(model: transformers.PreTrainedModel, prompt: Sequence[int], response: Sequence[int]) -> Tensor:
    ids = torch.tensor([*prompt, *response])
    logits = model(ids[None]).logits[0, len(prompt) - 1 : -1]
    return -torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none")


def gradient_error() -> float:
    """The largest relative error of any tensor in the first GRPO step. AdamW's momentum is then a tenth of it."""
    with (DUMP_FOLDER / "1.jsonl").open() as file:
        samples = [json.loads(line) for line in file]
    model = first_model()
    scores = torch.tensor([sample["score"] for sample in samples]).view(-1, SAMPLES)
    advantages = (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-6)
    tokens = sum(len(sample["response_ids"]) for sample in samples)
    for sample, advantage in zip(samples, advantages.flatten(), strict=True):
        loss = -advantage * log_probs(model, sample["prompt_ids"], sample["response_ids"]).sum() / tokens
        loss.backward()
    expected = {
        f"model.{name}.exp_avg": each.grad / 10 for name, each in model.named_parameters() if each.grad is not None
    }
    saved = {name: torch.empty_like(tensor) for name, tensor in expected.items()}
    with warnings.catch_warnings(action="ignore"):  # That no process group is in use.
        dcp.load(saved, checkpoint_id=RUN_FOLDER / "global_step_1/actor/optimizer", no_dist=True)
    errors = [(saved[name] - tensor).norm() / tensor.norm() for name, tensor in expected.items()]
    return float(torch.stack(errors).max())
