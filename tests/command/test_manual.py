"""The links, keys and YAML of the README and the docs. `test_manual_commands.py` runs their commands."""

import dataclasses
import re
import subprocess
import sys

import pytest
import yaml

from configs.compose import load_config
from configs.leaves import leaves_of
from configs.schema.data import DataFile
from configs.sweep import runs_of
from scripts import api_page
from tests.support.manual import BLOCKS, COMMANDS, DOCS, PAGES, ROOT, after, block
from trainer import main_sft
from trainer.doctor import arguments as doctor
from trainer.evaluate import arguments as evaluate
from trainer.main_ppo_sync import COMMAND


def test_links_lead_to_pages_and_headings_that_exist():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md", *DOCS.rglob("*.ipynb")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor and target.exists() else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append((page.name, path, anchor))
    assert not broken


def test_the_pages_that_the_source_names_exist():
    folders = ("configs", "reward", "rollout", "scripts", "trainer", "workers")
    files = [ROOT / "docker/Dockerfile", *(path for name in folders for path in (ROOT / name).rglob("*.py"))]
    named = {page for path in files for page in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text())}
    assert named and not [page for page in named if not (ROOT / page).exists()]


def test_the_page_of_the_api_is_what_the_source_generates():
    assert api_page.PAGE.read_text() == api_page.render_page(), "run: python -m scripts.api_page"


def test_each_guide_begins_with_its_command():
    guides = [page for page in DOCS.glob("how-to/*.md") if page.name != "index.md"]
    assert guides and not [page.name for page in guides if not re.match(r"# .*\n\n```", page.read_text())]


@pytest.mark.extended
def test_the_site_builds_with_its_search_and_names_no_file_of_another_host(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path], cwd=ROOT, check=True)
    assert "train_batch_size" in (tmp_path / "search/search_index.json").read_text()
    remote = r"""(<(?!a\b)\w+ [^>]*\b(src|href)=|url\(|@import )["']?(https?:)?//|class=.mermaid"""
    files = [*tmp_path.rglob("*.html"), *tmp_path.rglob("*.css")]
    assert not [path for path in files if re.search(remote, path.read_text())]


@pytest.mark.parametrize(("page", "words"), COMMANDS, ids=lambda value: value if isinstance(value, str) else "")
def test_a_command_names_real_scripts_and_keys(page, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tutorial_configs(tmp_path)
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
    write_tutorial_configs(tmp_path)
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


def write_tutorial_configs(folder):
    for name in ("sums.yaml", "sums_gpu.yaml"):
        (folder / name).write_text(block(f"# {name}"))


def as_stored(item):
    return dataclasses.asdict(DataFile(**item)) if isinstance(item, dict) else item
