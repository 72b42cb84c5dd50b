"""The links, keys and YAML of the README and the docs. `test_manual_commands.py` runs their commands."""

import dataclasses
import re

import pytest
import yaml

from configs.compose import load_config
from configs.leaves import leaves_of
from configs.schema.data import DataFile
from configs.sweep import runs_of
from tests.support.manual import BLOCKS, COMMANDS, PAGES, ROOT, after, block
from trainer import main_sft
from trainer.doctor import arguments as doctor
from trainer.evaluate import arguments as evaluate
from trainer.main_ppo_sync import COMMAND


def test_links_lead_to_pages_and_headings_that_exist():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor and target.exists() else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append((page.name, path, anchor))
    assert not broken


@pytest.mark.parametrize(("page", "words"), COMMANDS, ids=lambda value: value if isinstance(value, str) else "")
def test_a_command_names_real_scripts_and_keys(page, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sums.yaml").write_text(block("# sums.yaml"))
    if "trainer.evaluate" in words:
        load_config(evaluate.parse_arguments(after("trainer.evaluate", words)).overrides)
    assert all((ROOT / script).exists() for script in re.findall(r"scripts/[\w./]+", " ".join(words)))
    if "trainer.doctor" in words:
        doctor.parse_arguments([re.sub(r"^/shared\S*", ".", word) for word in after("trainer.doctor", words)])
    if "trainer.main_sft" in words:
        arguments = main_sft.COMMAND.parse_arguments(after("trainer.main_sft", words))
        load_config(arguments.overrides, arguments.config_path, arguments.config_name)
    launchers = ("trainer.main_ppo_sync", "scripts/quickstart", "scripts/cluster/slurm.sbatch")
    if launcher := next((word for word in words if word in launchers), None):
        words = after(launcher, words)
    if launcher or re.match(r"\w+\.[\w.]+=", words[0]):
        arguments = COMMAND.parse_arguments(words)
        runs = [run.overrides for run in runs_of(arguments.overrides)] if arguments.multirun else [arguments.overrides]
        for overrides in runs:
            load_config(overrides, arguments.config_path, arguments.config_name)


# Lists of agents and of tools are no configs. `test_manual_commands.py`, `test_vision_engines.py` and
# `test_frameworks.py` train with these.
NO_CONFIGS = [block("# agents.yaml"), block("tools:"), block("# zoom.yaml"), block("# commands.yaml")]
CONFIGS = [text for _, language, text in BLOCKS if language == "yaml" and text not in NO_CONFIGS]


@pytest.mark.parametrize("text", CONFIGS, ids=lambda text: text[:20])
def test_each_value_of_a_yaml_block_arrives_in_the_config(text, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    arrived = leaves_of(dataclasses.asdict(load_config([], str(tmp_path), "mine")))
    written = leaves_of(yaml.safe_load(text))
    written.pop("defaults", None)
    assert written
    for key, value in written.items():
        if isinstance(arrived[key], tuple):  # A single value stands for a list of one.
            value = tuple(value) if isinstance(value, list) else (value,)
            value = tuple(map(as_stored, value))
        assert arrived[key] == value, key


def as_stored(item):
    return dataclasses.asdict(DataFile(**item)) if isinstance(item, dict) else item
