"""The `trainer` and `ray_kwargs` sections."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from configs.schema.setting import setting

Precision = Literal["auto", "fp32", "bf16"]

_AUTO_SAVE_MINUTES = 30.0


@dataclass(frozen=True)
class KeepBestConfig:
    metric: str | None = setting(None, "A validation metric, such as val-core/openai/gsm8k/acc/mean@1; null: off")
    count: int = setting(1, "Its best steps are saved, and no keep limit removes them", at_least=1)
    mode: Literal["max", "min"] = setting("max", "Which values are the best")


@dataclass(frozen=True)
class TrainerConfig:
    project_name: str = setting("lockstep", "Names the run's folder and the wandb project")
    experiment_name: str = setting("run", "Names the run's folder and the wandb run")
    default_local_dir: str = setting("checkpoints/lockstep/run", "The run's folder: checkpoints and metrics.jsonl")
    dry_run: bool = setting(False, "Check everything and print the plan, without Ray or weights")
    supervised: bool = setting(False, "Fine-tune on dialogues, with no engine or reward; trainer.main_sft sets it")
    seed: int = setting(42, "The default of every other seed", at_least=0)
    device: Literal["auto", "cuda", "cpu"] = setting("auto", "auto: cuda if there is a GPU")
    precision: Precision = setting("auto", "Of compute; auto: bf16 if the hardware has it. Master weights are fp32")
    nnodes: int = setting(1, "Nodes in the pool", at_least=1)
    n_gpus_per_node: int | None = setting(None, "Devices per node; null: all GPUs, or one CPU process", at_least=1)
    device_memory_gb: float | None = setting(None, "For the memory estimate; null: as found, or 80 for a GPU", above=0)
    placement_timeout: float = setting(60.0, "Seconds to wait for devices that are in use", above=0)
    node_timeout: float = setting(1800.0, "Seconds to wait for a node in place of one that was lost", above=0)
    max_restarts: int = setting(3, "Times that lost workers are rebuilt from the last checkpoint", at_least=0)
    stall_seconds: float = setting(300.0, "After each such time of a wait, the log says what it is for", above=0)
    deterministic: bool = setting(False, "Same bits for multi-turn agents too: the embedded engine decodes them singly")
    total_epochs: int = setting(30, "Passes over the training rows", at_least=1)
    total_training_steps: int | None = setting(None, "Training ends at this limit or the epochs'", at_least=1)
    critic_warmup: int = setting(0, "The actor updates from this step on; steps count from 1", at_least=0)
    val_before_train: bool = setting(True, "Validate before the first step")
    val_only: bool = setting(False, "Validate, and stop")
    test_freq: int = setting(-1, "If positive, validate at its multiples and at the last step")
    save_freq: int | None = setting(None, "Save at its multiples and at the last step; null: at the last; -1: never")
    test_freq_unit: Literal["step", "epoch"] = setting("step", "What test_freq counts")
    save_freq_unit: Literal["step", "epoch"] = setting("step", "What save_freq counts")
    save_interval_minutes: float | Literal["auto"] | None = setting(
        "auto", "Also save this long after the last save; auto: 30, keeping only the newest; null: never", above=0
    )
    save_timeout: float = setting(3600.0, "Seconds that writing a checkpoint may take, or the run ends", above=0)
    max_skipped_steps: int = setting(3, "Stop when every update was skipped in this many steps in a row", at_least=1)
    resume_mode: Literal["auto", "disable", "resume_path"] = setting("auto", "auto: the folder's latest checkpoint")
    resume_from_path: str | None = setting(None, "A global_step_N folder, for resume_mode=resume_path")
    max_actor_ckpt_to_keep: int | None = setting(None, "null: all", at_least=1)
    max_critic_ckpt_to_keep: int | None = setting(None, "null: all", at_least=1)
    keep_best: KeepBestConfig = KeepBestConfig()
    logger: tuple[Literal["console", "wandb", "tensorboard"], ...] = setting(("console",), "One name or a list")
    log_val_generations: int = setting(10, "Validation samples shown in wandb and TensorBoard", at_least=0)
    rollout_data_dir: str | None = setting(None, "Folder for each step's samples, as <step>.jsonl")
    validation_data_dir: str | None = setting(None, "Folder for each validation's samples, as <step>.jsonl")
    dump_token_ids: bool = setting(False, "Add token ids, mask and rollout log-probs to both dumps")
    solved_above: float | None = setting(None, "The ledger calls a higher acc or score solved; null: their mid-range")
    profile_steps: tuple[int, ...] = setting((), "Steps of which each device writes a torch.profiler trace", at_least=1)

    @property
    def run_folder(self) -> Path:
        return Path(self.default_local_dir).expanduser().absolute()

    @property
    def dump_folders(self) -> dict[str, Path]:
        given = {"train": self.rollout_data_dir, "validation": self.validation_data_dir}
        return {split: Path(folder).expanduser().absolute() for split, folder in given.items() if folder}

    @property
    def minutes_between_saves(self) -> float | None:
        if self.save_interval_minutes != "auto":
            return self.save_interval_minutes
        return None if self._declines_saves else _AUTO_SAVE_MINUTES

    @property
    def saves(self) -> bool:
        is_asked = not self._declines_saves or self.minutes_between_saves or self.keep_best.metric
        return bool(is_asked) and not self.val_only

    @property
    def _declines_saves(self) -> bool:
        """verl's scripts say so with -1."""
        return self.save_freq is not None and self.save_freq <= 0


@dataclass(frozen=True)
class RayConfig:
    ray_init: Mapping[str, Any] = setting({"num_cpus": None}, "Passed to ray.init")
