import json
import logging
from pathlib import Path

import pytest

from configs.compose import load_config
from trainer.data.rows import load_rows


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("lockstep"), "propagate", True)


@pytest.fixture
def save():
    def save(name, rows):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return name

    return save


@pytest.fixture
def typed():
    """The rows that these overrides give."""
    return lambda *overrides, split="train": load_rows(load_config(overrides).data, split)
