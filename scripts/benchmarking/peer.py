"""TRL on a timed workload, and the search for its fastest settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scripts.benchmarking.running import Run, RunFailed, run_trl
from scripts.benchmarking.workloads import NEW_TOKENS, SAMPLES, Bench

Settings = dict[str, Any]
_MICRO_BATCH = "per_device_train_batch_size"


@dataclass(frozen=True)
class Peer:
    bench: Bench
    name: str
    rows: Path
    responses: int

    def train(self, settings: Settings) -> Run:
        return self._run(settings, self.bench.options.steps + 1, self.responses, NEW_TOKENS)

    def fastest_settings(self) -> Settings:
        """Generation and the update are tried apart. On a CPU the tries are small: half the length, or one group."""
        is_small = self.bench.device == "cpu"
        steps = 1 if is_small else 2
        tokens = NEW_TOKENS // 2 if is_small else NEW_TOKENS
        responses = SAMPLES if is_small else self.responses
        sizes = (1, 2, 4, 8) if is_small else (8, 16, 32, 64)

        def generating(settings: Settings) -> float:
            run = self._run(settings, steps, self.responses, tokens, only="gen")
            return run.steps[-1]["timing_s/gen"]

        def updating(settings: Settings) -> float:
            run = self._run(settings, steps, responses, NEW_TOKENS, only="update")
            return run.steps[-1]["timing_s/update_actor"]

        micro_batches = [{_MICRO_BATCH: size} for size in sizes if size <= self.responses]
        return _fastest(self._ways_to_generate(), generating) | _fastest(micro_batches, updating)

    def _ways_to_generate(self) -> list[Settings]:
        ways: list[Settings] = [{}]
        if self.bench.precision == "fp32":  # In bf16 it casts the master weights too.
            cache = {"num_blocks": 4 * self.responses, "max_batch_tokens": 1024} if self.bench.device == "cpu" else {}
            ways.append(
                {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": cache}
            )
        if self.bench.options.vllm_python:
            ways.append({"use_vllm": True, "vllm_max_model_length": 2048})
        if len(ways) < 3:
            print("TRL's continuous batching is tried only in fp32, and its vLLM mode only with --vllm-python.")
        return ways

    def _run(self, settings: Settings, steps: int, responses: int, tokens: int, only: str | None = None) -> Run:
        config: Settings = {"num_generations": SAMPLES, "max_completion_length": tokens, "max_steps": steps}
        config |= {"shuffle_dataset": False, _MICRO_BATCH: SAMPLES}
        if settings.get("use_vllm"):  # The correction would cost it a pass that Lockstep does not make either.
            config |= {
                "generation_kwargs": {"ignore_eos": True, "stop_token_ids": []},
                "vllm_importance_sampling_correction": False,
            }
        job = {"rows": self.rows, "responses": responses, "reward": "digits", "only": only, "config": config | settings}
        run = run_trl(self.bench, self.name, job)
        if any(step["response_length/mean"] != tokens for step in run.steps):
            raise RunFailed(f"TRL did not generate exactly {tokens} tokens per response.")
        return run


def _fastest(candidates: Sequence[Settings], seconds_of: Callable[[Settings], float]) -> Settings:
    timed = {}
    for index, settings in enumerate(candidates):
        try:
            timed[index] = seconds_of(settings)
            print(f"Trying TRL with {settings or 'its default generation'}: {timed[index]:.1f} s", flush=True)
        except RunFailed as error:
            print(f"Trying TRL with {settings or 'its default generation'}: failed. {error}", flush=True)
    if not timed:
        raise RunFailed("TRL ran with none of these settings.")
    return candidates[min(timed, key=timed.__getitem__)]
