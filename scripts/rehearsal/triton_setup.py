"""Triton, for the parts that need it. It stays out of the trainer's environment, since torch acts on finding it."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

VERSION = "3.7.1"  # The one that the pinned torch's CUDA build brings.


def triton_path() -> list[str]:
    """What to add to the import path. The first call on a machine installs Triton, unless torch came with it."""
    if importlib.util.find_spec("triton"):
        return []
    root = Path(os.environ.get("LOCKSTEP_TRITON") or Path.home() / ".cache/lockstep/triton")
    folder = root / f"{VERSION}-{sys.implementation.cache_tag}"
    if not folder.exists():
        print(f"Installing Triton {VERSION} into {folder}. It takes 700 MB.", file=sys.stderr)
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as staging:  # So that an interrupted install leaves no folder.
            target = Path(staging, "packages")
            install = ["pip", "install", "--quiet", "--no-deps", "--target", str(target), f"triton=={VERSION}"]
            subprocess.run([sys.executable, "-m", *install], check=True)
            if not folder.exists():  # Another run may have been quicker.
                target.rename(folder)
    return [str(folder)]
