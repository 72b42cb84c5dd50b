"""Makes the recipes' data. Each maker fills an empty folder with train.jsonl and test.jsonl."""

import importlib
import logging
import shutil
import tempfile
from pathlib import Path

from configs.errors import LockstepError, summarize
from configs.schema import DataConfig

logger = logging.getLogger("lockstep")


def default_folder(name: str) -> Path:
    return Path("data", name)


def prepare(name: str, folder: Path, **sources: str) -> None:
    """The folder appears whole, or not at all."""
    if folder.is_file() or (folder.exists() and any(folder.iterdir())):
        raise LockstepError(f"{folder} is not empty. Remove it, or choose another folder.")
    if folder.resolve() == Path.cwd():
        raise LockstepError(f"Name a new folder, such as {default_folder(name)}.")
    try:
        folder.absolute().parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".partial-", dir=folder.absolute().parent))
        try:
            made = scratch / name
            made.mkdir()
            importlib.import_module(f"{__name__}.{name}").make(made, **sources)
            made.replace(folder)
        finally:
            shutil.rmtree(scratch)
    except OSError as error:
        raise LockstepError(f"Cannot prepare {name} in {folder}. {summarize(error)}") from None
    logger.info("The %s data is in %s.", name, folder)


def prepare_if_missing(config: DataConfig, is_dry_run: bool) -> None:
    if config.prepare is None:
        return
    folder = default_folder(config.prepare)
    is_read = any(Path(name).parent == folder for name in (*config.train_files, *config.val_files))
    if folder.exists() or not is_read:
        return
    if is_dry_run:
        raise LockstepError(
            f"A real run would make {folder} first (data.prepare), but a dry run writes nothing. "
            f"Run: python -m trainer.prepare {config.prepare}"
        )
    prepare(config.prepare, folder)
