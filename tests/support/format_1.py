"""Two steps of PPO on a tiny model, as release 0.1.0 left them. Its paths are relative to its folder.

Never write it anew with later code. Its report is left out for its size.
"""

import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

FLAGS = ("--config-path", ".", "--config-name", "settings")


def copy_run(folder):
    """Its settings.yaml then has no save key."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1", folder, dirs_exist_ok=True)
    settings = folder / "settings.yaml"
    settings.write_text(settings.read_text().replace("  save_freq: 2\n", ""))
    return folder


def write_other_model(source, target):
    """Only one matrix differs."""
    tensors = {name: tensor.clone() for name, tensor in load_file(source / "model.safetensors").items()}
    tensors["model.layers.0.self_attn.v_proj.weight"] *= -8
    if source != target:
        shutil.copytree(source, target)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and not path.name.endswith((".lock", ".owner")))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
