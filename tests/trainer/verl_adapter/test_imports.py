"""Which `verl` names load, and what the others are told."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from trainer.verl_adapter.names import MODULES


def test_every_listed_name_loads():
    for module, names in MODULES.items():
        for name in names:
            assert callable(getattr(importlib.import_module(module), name))
    assert not hasattr(importlib.import_module("verl"), "anything")


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("from verl import DataProto", "no verl.DataProto.*reward.custom_reward_function"),
        ("from verl.protocol import DataProto", "no batch object"),
        ("from verl.trainer.ppo.core_algos import register_adv_est", "algorithm.adv_estimator=my_file.py:function"),
        ("from verl.trainer.ppo import core_algos", "policy_loss.loss_mode=my_file.py:function"),
        ("from verl.experimental.reward_loop.reward_manager.base import RewardManagerBase", "reward.components"),
        ("from verl.workers.reward_manager import register", "reward.components"),
        ("from verl.utils.reward_score import geo3k", "default_compute_score"),
        ("from verl.tools.schemas import Other", "no verl.tools.schemas.Other"),
        ("import verl.single_controller.ray", "docs/reference/verl-files.md"),
    ],
)
def test_any_other_import_says_what_to_use(statement, advice):
    with pytest.raises(ImportError, match=advice):
        exec(statement)


def test_a_reward_file_in_a_checkout_of_verl_gets_the_adapter_and_no_torch(tmp_path):
    (tmp_path / "verl").mkdir()
    (tmp_path / "verl/__init__.py").write_text("raise RuntimeError('the real one')")
    (tmp_path / "mine.py").write_text(
        "import verl\n"
        "from verl.utils.profiler import simple_timer\n"
        "from verl.utils.reward_score import default_compute_score, gsm8k, math_dapo\n"
        "score = verl.utils.reward_score.gsm8k.compute_score('#### 3', '3')\n"
    )
    program = (
        "import sys, trainer.run.import_guard, trainer.verl_adapter.dataset\n"
        "from configs.user_code import UserCode\n"
        "mine = UserCode.given().import_module('mine.py', 'key')\n"
        "print(mine.score, sys.modules.keys() & {'torch', 'transformers', 'pydantic'})"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    ran = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ran.stdout == "1.0 set()\n", ran.stderr
