"""The commands and code of the README and the docs."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from configs.compose import load_config
from tests.support.command import read_metrics, run_command
from trainer.main_ppo_sync import parse_arguments

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = [
    (page.name, language, text)
    for page in PAGES
    for language, text in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())
]
COMMANDS = [
    (page, shlex.split(line, comments=True))
    for page, language, text in BLOCKS
    if language in ("sh", "bash")
    for line in text.replace("\\\n", " ").splitlines()
]


def block(start):
    return next(text for _, _, text in BLOCKS if text.startswith(start))


def after(word, words):
    return [each for each in words[words.index(word) + 1 :] if each != "..."]


def test_links_lead_to_pages_and_headings_that_exist():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor and target.exists() else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            broken += [(page.name, path, anchor)] * (not target.exists() or (bool(anchor) and anchor not in anchors))
    assert not broken


@pytest.mark.parametrize(("page", "words"), COMMANDS, ids=lambda value: value if isinstance(value, str) else "")
def test_a_command_names_real_scripts_and_keys(page, words):
    assert all((ROOT / script).exists() for script in re.findall(r"scripts/[\w./]+", " ".join(words)))
    launchers = ("trainer.main_ppo_sync", "scripts/quickstart", "scripts/cluster/slurm.sbatch")
    if launcher := next((word for word in words if word in launchers), None):
        words = after(launcher, words)
    if launcher or re.match(r"\w+\.[\w.]+=", words[0]):
        arguments = parse_arguments(words)
        load_config(arguments.overrides, arguments.config_path, arguments.config_name)


@pytest.mark.parametrize(
    "text", [text for _, language, text in BLOCKS if language == "yaml"], ids=lambda text: text[:20]
)
def test_yaml_for_the_config_is_accepted(text, tmp_path):
    tree = yaml.safe_load(text)
    if isinstance(tree, dict) and "tools" not in tree:  # The others run below.
        (tmp_path / "mine.yaml").write_text(text)
        assert load_config([], str(tmp_path), "mine") != load_config()


@pytest.mark.extended
def test_the_readmes_command_trains_with_the_manuals_files_and_its_checkpoint_exports(tiny_model, tmp_path):
    """Only the model and the sizes are changed, and the manual's agents, tools, estimator and loss are added."""
    code = [text for _, language, text in BLOCKS if language == "python"]
    unnamed = {"from openai": "my_agents.py", "from rollout.tools": "my_tools.py"}
    for text in code:
        named = re.match(r"# (\w+\.py)", text)
        name = named[1] if named else next(name for start, name in unnamed.items() if text.startswith(start))
        with (tmp_path / name).open("a") as file:
            file.write(text)
    (tmp_path / "agents.yaml").write_text(block("# agents.yaml") + "- {name: my_agent, _target_: my_agents.my_agent}")
    (tmp_path / "tools.yaml").write_text(block("tools:"))
    agents = ["second_chance", "my_agent", "tool_agent", "single_turn_agent"]
    rows = [json.dumps(json.loads(block('{"prompt"')) | {"agent_name": name}) + "\n" for name in agents * 2]
    for name in ("train.jsonl", "test.jsonl"):
        (tmp_path / name).write_text("".join(rows))
    words = next(words for page, words in COMMANDS if page == "README.md" and "data.train_files=train.jsonl" in words)
    changes = {
        "model.path": tiny_model(),
        "trainer.total_training_steps": 10,
        "rollout.n": 2,
        "data.max_response_length": 6,
        "rollout.agent.agent_loop_config_path": "agents.yaml",
        "rollout.multi_turn": "{tool_config_path:tools.yaml,function_tool_path:my_tools.py,format:bang}",
        "algorithm.adv_estimator": "mine.py:median_baseline",
        "actor.policy_loss.loss_mode": "mine.py:squared_trust",
    }
    run_command(tmp_path, changes, *after("trainer.main_ppo_sync", words))
    run = tmp_path / "checkpoints/lockstep/run"
    metrics = read_metrics(run)[10]
    assert metrics["rollout/failed/count"] == 0 and {"actor/drift", "reward_extra/characters/mean"} <= set(metrics)
    for module in ("trainer.export", "trainer.report"):
        words = next(words for _, words in COMMANDS if module in words)
        subprocess.run([sys.executable, "-m", module, *after(module, words)], cwd=tmp_path, check=True)
    assert list(tmp_path.glob("my_model/*.safetensors"))
