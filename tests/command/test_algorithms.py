"""Sampling schemes, LoRA and the uses of a checkpoint, through the real command."""

import subprocess
import sys
from collections import Counter

import pytest
import torch
from peft import PeftModel

from tests.support import plain
from tests.support.command import (
    read_lines,
    read_metrics,
    run_command,
    run_warm,
    start_command,
    toy_settings,
    write_rows,
)
from tests.support.faults import NEVER, hold_at, stateful_settings, wait_until_held
from tests.support.models import load_plain

pytestmark = pytest.mark.slow

BRIEFED = """
from verl.utils.dataset.rl_dataset import RLHFDataset

class Briefed(RLHFDataset):
    def _build_messages(self, example, key):
        return [{"role": "user", "content": "be " + super()._build_messages(example, key)[0]["content"]}]
"""


def assert_sampled_from(model, lines):
    batch = plain.Padded.of([line["prompt_ids"] for line in lines], [line["response_ids"] for line in lines])
    expected = plain.log_probs_and_entropy(model, batch)[0][batch.mask > 0].tolist()
    assert [value for line in lines for value in line["rollout_log_probs"]] == pytest.approx(expected, abs=1e-4)


def test_remax_on_weighted_files_subtracts_the_greedy_score(tiny_model, tmp_path):
    settings = toy_settings(tmp_path, tiny_model(), rows=4)
    files = [write_rows(tmp_path / f"{name}.jsonl", 6, source=name) for name in ("often", "rare")]
    settings |= {"data.train_files": f"[{files[0]},{files[1]}]", "data.train_weights": "[3,1]"}
    settings |= {"data.val_files": files[0], "trainer.validation_data_dir": tmp_path / "validation"}
    run_warm(tmp_path, settings | {"algorithm.adv_estimator": "remax", "trainer.total_training_steps": 1})
    lines, metrics = read_lines(tmp_path / "rollouts/1.jsonl"), read_metrics(tmp_path / "run")[1]
    assert Counter(line["data_source"] for line in lines) == {"often": 9, "rare": 3}
    greedy = {line["input"]: line["score"] for line in read_lines(tmp_path / "validation/0.jsonl")}
    advantages = [line["score"] - greedy[line["input"]] for line in lines]
    extremes = [metrics[f"critic/advantages/{name}"] for name in ("min", "max")]
    assert extremes == pytest.approx([min(advantages), max(advantages)], abs=1e-5) and any(advantages)


def test_dynamic_sampling_with_gdpo_on_a_users_data_set_class(tiny_model, tmp_path):
    (tmp_path / "my_data.py").write_text(BRIEFED)
    settings = toy_settings(tmp_path, tiny_model(), rows=4) | {
        "data.custom_cls": "{path:my_data.py,name:Briefed}",
        "algorithm.adv_estimator": "gdpo",
        "algorithm.gdpo_reward_keys": "[score,acc]",
        "algorithm.filter_groups": "{enable:true,metric:score}",
        "actor.policy_loss.loss_mode": "cispo",
        "algorithm.rollout_correction.rollout_is": "token",
        "trainer.total_training_steps": 1,
    }
    run_warm(tmp_path, settings)
    lines, metrics = read_lines(tmp_path / "rollouts/1.jsonl"), read_metrics(tmp_path / "run")[1]
    assert len(lines) == 12 and all("be row" in line["input"] and line["gts"] != "flat" for line in lines)
    assert metrics["train/num_gen_batches"] == 2 and metrics["actor/grad_norm"] > 0


def test_a_lora_run_keeps_its_best_step_and_is_evaluated_and_exported_while_it_goes_on(tiny_model, tmp_path):
    metric, run = "val-core/toy/acc/mean@1", tmp_path / "run"
    settings = stateful_settings(tmp_path, tiny_model(), steps=4) | {"model.lora_rank": 4, "critic.model.lora_rank": 2}
    settings |= {"trainer.test_freq": 1, "trainer.keep_best.metric": metric, "trainer.max_actor_ckpt_to_keep": 1}
    hold_at(tmp_path, 3)
    with start_command(tmp_path, settings) as running:
        wait_until_held(running, tmp_path)
        before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != ".lock"}
        only = {
            "trainer.val_only": True,
            "data.train_files": None,
            "reward.custom_reward_function.name": "compute_score",
        }
        ungated = {key: value for key, value in settings.items() if "reward_kwargs" not in key}
        run_command(tmp_path, ungated | only)
        subprocess.run([sys.executable, "-m", "trainer.export", run, tmp_path / "exported"], check=True)
        assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != ".lock"} == before
        hold_at(tmp_path, NEVER)
        running.finish()

    [evaluation] = tmp_path.glob("run-eval/step_2-*")
    outputs = [[line["output"] for line in read_lines(each / "validation/2.jsonl")] for each in (evaluation, tmp_path)]
    assert outputs[0] == outputs[1]
    assert_sampled_from(load_plain(tmp_path / "exported"), read_lines(tmp_path / "rollouts/3.jsonl"))
    metrics = read_metrics(run)
    assert metrics[1]["actor/reward_kl_penalty"] == pytest.approx(0, abs=1e-6)
    assert abs(metrics[4]["actor/reward_kl_penalty"]) > 1e-3
    best = max(range(1, 5), key=lambda step: metrics[step][metric])
    assert (run / "best_checkpointed_iteration.txt").read_text() == str(best)
    assert {path.parent.name for path in run.glob("*/actor")} == {f"global_step_{step}" for step in (best, 4)}
    adapted = PeftModel.from_pretrained(load_plain(tiny_model()), run / "global_step_4/actor/lora_adapter")
    merged = load_plain(run / "global_step_4/actor/huggingface")
    torch.testing.assert_close(adapted.merge_and_unload().state_dict(), merged.state_dict())
