"""Recognises verl's checkpoints, whose folders have the same names as ours."""

import shlex
from pathlib import Path

from configs.errors import LockstepError
from trainer.checkpoints.manifest import MANIFEST

_MEGATRON_FILES = ("*/dist_ckpt", "*/*/dist_ckpt", "*/transformer_config.json", "*/ckpt_contents.json")
_FILES = ("data.pt", "*/*_world_size_*_rank_*.pt", "*/fsdp_config.json", *_MEGATRON_FILES)


def refuse_if_verls(folder: Path, what_else: str) -> None:
    """`what_else` goes on from "..., and "."""
    if (folder / MANIFEST).exists() or not _has(folder, _FILES):
        return
    actor = folder / "actor"
    exports = [
        each for each in (actor / "huggingface", actor / "model/huggingface") if _has(each, ("*.safetensors", "*.bin"))
    ]
    merge, weights = "", exports[0] if exports else Path("merged")
    if not exports:
        backend = "megatron" if _has(folder, _MEGATRON_FILES) else "fsdp"
        merge = (
            "in verl's environment, run:\n  python -m verl.model_merger merge "
            f"--backend {backend} --local_dir {shlex.quote(str(actor))} --target_dir merged\nThen "
        )
    raise LockstepError(
        f"{folder} is a checkpoint of verl's. Lockstep cannot resume it, and has changed nothing there.\n"
        f"To start from its weights: {merge}"
        f"set actor_rollout_ref.model.path={shlex.quote(str(weights))}, and {what_else}."
    )


def refuse_verls_run_folder(root: Path) -> None:
    """Even a fresh start would write over its marker and its steps."""
    for folder in sorted(root.glob("global_step_*"), key=lambda each: (len(each.name), each.name), reverse=True):
        refuse_if_verls(folder, "give trainer.experiment_name or trainer.default_local_dir a new value")


def _has(folder: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)
