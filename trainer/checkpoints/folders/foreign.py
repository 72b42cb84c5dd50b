"""Recognises verl's checkpoints, whose folders have the same names as ours."""

import shlex
from pathlib import Path

from configs.errors import LockstepError
from configs.sections import MODEL
from trainer.checkpoints.manifest import MANIFEST

_MEGATRON_FILES = ("*/dist_ckpt", "*/*/dist_ckpt", "*/transformer_config.json", "*/ckpt_contents.json")
_FILES = ("data.pt", "*/*_world_size_*_rank_*.pt", "*/fsdp_config.json", *_MEGATRON_FILES)


def refuse_if_verls(folder: Path, what_else: str) -> None:
    """`what_else` goes on from "..., and "."""
    if (folder / MANIFEST).exists() or not _has(folder, _FILES):
        return
    actor = folder / "actor"
    weights = _export_of(actor)
    merge = ""
    if weights is None:
        weights = Path("merged")
        backend = "megatron" if _has(folder, _MEGATRON_FILES) else "fsdp"
        merge = (
            "in verl's environment, run:\n  python -m verl.model_merger merge "
            f"--backend {backend} --local_dir {shlex.quote(str(actor))} --target_dir merged\nThen "
        )
    keys = f"{MODEL}.path={shlex.quote(str(weights))}"
    if adapter := _adapter_of(actor):
        keys += f" {MODEL}.lora_adapter_path={shlex.quote(str(adapter))}"
    critic = " For its critic, merge critic/ too and set critic.model.path." if (folder / "critic").is_dir() else ""
    raise LockstepError(
        f"{folder} is a checkpoint of verl's. Lockstep cannot resume it, and has changed nothing there.\n"
        f"To start from its weights: {merge}set {keys}, and {what_else}.{critic}"
    )


def _export_of(actor: Path) -> Path | None:
    if (actor / "lora_train_meta.json").exists() and not (actor / "lora_adapter").is_dir():
        return None  # Only the merger takes the adapter out.
    for folder in (actor / "huggingface", actor / "model/huggingface"):
        if _has(folder, ("*.safetensors", "*.bin")):
            return folder
    return None


def _adapter_of(actor: Path) -> Path | None:
    """verl's merger leaves the base weights as they are, and writes the adapter beside them."""
    if (actor / "lora_adapter").is_dir():
        return actor / "lora_adapter"
    return Path("merged/lora_adapter") if (actor / "lora_train_meta.json").exists() else None


def refuse_verls_run_folder(root: Path) -> None:
    """Even a fresh start would write over its marker and its steps."""
    for folder in sorted(root.glob("global_step_*"), key=lambda each: (len(each.name), each.name), reverse=True):
        refuse_if_verls(folder, "give trainer.experiment_name or trainer.default_local_dir a new value")


def _has(folder: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)
