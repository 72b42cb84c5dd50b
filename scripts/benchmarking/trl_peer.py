"""Trains with TRL's GRPO trainer, and writes `metrics.jsonl` under Lockstep's names. Its argument is a job, as JSON."""

import functools
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from PIL import Image
from transformers import AutoProcessor, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_generation

from reward import arithmetic
from scripts.benchmarking import user_code
from scripts.benchmarking.workloads import PROCESSOR_OPTIONS


class TimedTrainer(GRPOTrainer):
    metrics: dict[str, float]
    only: str | None  # In a search for settings, the one phase that matters.
    hurries_first_step: bool  # It is not timed, and on a CPU one response and one micro-batch warm everything up.
    passes = 0

    @property
    def is_hurrying(self) -> bool:
        return self.hurries_first_step and not self.state.global_step

    def _generate_single_turn(self, prompt_ids: Any, images: Any, fields: Any, *args: Any, **options: Any) -> Any:
        if self.is_hurrying:
            of_first = {name: values[:1] for name, values in fields.items()}
            super()._generate_single_turn(prompt_ids[:1], images and images[:1], of_first, *args, **options)
        if self.only == "update" or self.is_hurrying:
            return torch.randint(3, 40, (len(prompt_ids), self.args.max_completion_length)).tolist(), None, None
        return super()._generate_single_turn(prompt_ids, images, fields, *args, **options)

    def compute_loss(self, *args: Any, **options: Any) -> Any:
        self.passes += 1
        if self.only == "gen" or (self.is_hurrying and self.passes > 1):
            return torch.zeros((), requires_grad=True) + 0
        return super().compute_loss(*args, **options)

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        started = _now()
        outputs = super()._generate_and_score_completions(inputs)
        self.metrics["timing_s/gen"] = _now() - started
        self.metrics["response_length/mean"] = float(outputs["completion_mask"].sum(1).float().mean())
        return outputs


class Recorder(TrainerCallback):
    """Completes each step's metrics, and appends them to the file."""

    def __init__(self, metrics: dict[str, float], path: Path) -> None:
        self._metrics = metrics
        self._path = path

    def on_step_begin(self, *args: Any, **others: Any) -> None:
        self._started = _now()

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        metrics = self._metrics
        metrics["timing_s/step"] = _now() - self._started
        metrics["timing_s/update_actor"] = metrics["timing_s/step"] - metrics["timing_s/gen"]
        if torch.cuda.is_available():
            metrics["actor/perf/max_memory_reserved_gb"] = torch.cuda.max_memory_reserved() / 2**30
        with self._path.open("a") as file:
            print(json.dumps({"step": state.global_step, "data": metrics}), file=file)


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _config_for(job: dict[str, Any]) -> Any:
    # Lockstep's defaults, where TRL's differ.
    same = {"lr_scheduler_type": "constant", "weight_decay": 0.01, "disable_dropout": True, "beta": 0.0}
    return GRPOConfig(
        output_dir=job["folder"],
        model_init_kwargs={"dtype": torch.float32},
        bf16=job["precision"] == "bf16",
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        gradient_accumulation_steps=job["responses"] // job["config"]["per_device_train_batch_size"],
        save_strategy="no",
        report_to="none",
        **same | job["config"],
    )


def _trl_row(row: dict[str, Any]) -> dict[str, Any]:
    images = {"images": [Image.open(path) for path in row["images"]]} if "images" in row else {}
    return {"prompt": row["prompt"], "truth": row["reward_model"]["ground_truth"], **images}


def main() -> None:
    job = json.loads(sys.argv[1])
    metrics: dict[str, float] = {}

    def reward(completions: list[Any], completion_ids: list[list[int]], truth: list[str], **others: Any) -> list[float]:
        texts = [messages[0]["content"] for messages in completions]
        if job["reward"] == "digits":
            scores = [user_code.compute_score(text) for text in texts]
        else:
            ends = ["completed" if ids[-1] == trainer.processing_class.eos_token_id else "" for ids in completion_ids]
            rows = zip(texts, truth, ends, strict=True)
            scores = [arithmetic.compute_score("", text, own, {"stop_reason": end})["score"] for text, own, end in rows]
        metrics["critic/score/mean"] = sum(scores) / len(scores)
        return scores

    rows = [json.loads(line) for line in Path(job["rows"]).read_text().splitlines()]
    config = _config_for(job)
    dataset = Dataset.from_list(list(map(_trl_row, rows)))
    processor = None
    if "images" in rows[0]:
        processor = AutoProcessor.from_pretrained(job["model"], padding_side="left", **PROCESSOR_OPTIONS)
    if config.use_vllm:  # TRL has no setting for its precision, which would follow the model's files.
        options: dict[str, Any] = {"dtype": "bfloat16" if config.bf16 else "float32"}
        if config.use_cpu:
            options["kv_cache_memory_bytes"] = 2**30
        vllm_generation.LLM = functools.partial(vllm_generation.LLM, **options)
    recorder = Recorder(metrics, Path(job["folder"], "metrics.jsonl"))
    trainer = TimedTrainer(job["model"], reward, config, dataset, processing_class=processor, callbacks=[recorder])
    trainer.metrics = metrics
    trainer.only = job.get("only")
    trainer.hurries_first_step = bool(
        config.use_cpu and job["reward"] == "digits" and not (trainer.only or config.use_vllm)
    )
    if job["reward"] == "digits":  # No token ends a response.
        trainer.eos_token_ids = [-1]
        if not config.use_vllm:
            trainer.generation_kwargs["eos_token_id"] = trainer.generation_config.eos_token_id = -1
    trainer.train()


if __name__ == "__main__":
    main()
