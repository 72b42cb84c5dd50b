"""Finding, checking, keeping and exporting checkpoints, which real roles on one device have written."""

import dataclasses
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading

import pytest
import torch
import transformers

from configs.errors import LockstepError
from configs.roles import roles_of
from tests.support.command import read_tensors
from tests.support.in_process import build_actor
from tests.support.models import load_plain
from tests.support.saving import Run, identity_with, save_shard
from tests.support.sessions import config_with
from trainer.checkpoints.exports.conversion import convert
from trainer.checkpoints.folders import lock
from trainer.checkpoints.folders.evaluation import apart_from_training
from trainer.checkpoints.identity.architectures import architectures_of
from trainer.checkpoints.keeping import Validated
from trainer.checkpoints.manifest import MANIFEST, MARKER
from trainer.learning.learner import LearnerState
from trainer.preflight.start import start_of
from workers.training import storage


@pytest.fixture
def run(tiny_model, device, tmp_path):
    return lambda model="llama", **settings: Run(tmp_path / "run", tiny_model(model), device, settings)


def test_the_three_resume_modes(run, tmp_path):
    own = run()
    assert own.start().progress.step == 0
    early, _ = own.save(2), own.save(10)
    assert (own.start().progress.step, own.start().progress.metrics) == (10, {"a": 1.5})
    assert own.start(**{"trainer.resume_mode": "disable"}).progress.step == 0
    by_path = {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": early}
    assert (own.start(**by_path).progress.step, own.start(**by_path).progress.data.rows_done) == (2, 6)
    fork = own.start(**by_path, **{"trainer.default_local_dir": tmp_path / "fork"})
    assert own.start(**by_path).run_id == own.start().run_id != fork.run_id


def test_the_manifest_of_format_2(run):
    stored = json.loads((run().save(3) / MANIFEST).read_text())
    learner = {"kl_coefficient": 0.7, "schedule_steps": {"actor": 2, "critic": 3}, "skipped_steps": {}}
    expected = {
        "format_version": 2,
        "is_provisional": False,
        "step": 3,
        "data": {"epoch": 1, "rows_done": 6, "fingerprint": "", "deferred": [], "unfinished": 0},
        "learner": learner,
    }
    assert stored.items() >= expected.items()
    assert stored.keys() - expected.keys() == {
        "batch_policy",
        "code",
        "metrics",
        "run_id",
        "settings",
        "architectures",
        "files",
        "origin",
        "inherited",
        "checksum",
    }


def test_what_a_resume_takes_from_the_checkpoint_and_what_from_the_config(run):
    own = run(**{"algorithm.kl_ctrl.type": "adaptive", "critic.checkpoint.save_contents": "[model,extra]"})
    own.save(5)
    assert own.start().progress.learner == LearnerState(0.7, {"actor": 4, "critic": 5})
    changes = {"actor.checkpoint.load_contents": "[model]", "algorithm.kl_ctrl.kl_coef": 0.2}
    changes |= {"critic.checkpoint.load_contents": "[model,optimizer,extra]"}
    changed = own.start(**changes)
    assert changed.progress.learner == LearnerState(0.2, {"critic": 5})
    assert changed.contents == {"actor": {"model"}, "critic": {"model", "extra"}}
    assert own.start().changes(identity_with(own.config)) == []
    assert "algorithm.kl_ctrl.kl_coef: 0.001 -> 0.2" in changed.changes(
        identity_with(config_with(own.settings | changes))
    )


def test_edited_files_and_other_given_objects_are_changes(run):
    own = run()
    own.save(1)
    start = own.start()
    code = {"edited.py": "1", "same.py": "1", "gone.py": "1"}
    start = dataclasses.replace(start, saved=dataclasses.replace(start.saved, code=code))
    now = identity_with(own.config, code={"edited.py": "2", "same.py": "1", "new.py": "1", "given://loss": "1"})
    assert start.changes(now) == ["edited.py: its code has changed", "given://loss: its code has changed"]


def test_a_critic_may_be_added_and_only_another_architecture_is_refused(run):
    own = run(**{"algorithm.adv_estimator": "grpo"})
    own.save(1)
    start = own.start(**{"algorithm.adv_estimator": "gae"})
    assert list(start.contents) == ["actor"]
    start.check_architectures(own.architectures)
    with pytest.raises(LockstepError, match="another architecture: num_attention_heads 4, not 2; lora_rank 0, not 8"):
        start.check_architectures({"actor": own.architectures["actor"] | {"num_attention_heads": 2, "lora_rank": 8}})


def test_another_scale_of_an_adapter_is_refused_and_a_damaged_one_is_not_exported(run, tiny_model, tmp_path):
    own = run(**{"model.lora_rank": 2, "model.lora_alpha": 128})
    folder, forgetful = own.save(1), config_with({"model.lora_rank": 2})
    current = architectures_of(roles_of(forgetful), {"actor": transformers.AutoConfig.from_pretrained(tiny_model())})
    with pytest.raises(LockstepError, match=r"lora_alpha 128.0, not 16.0"):
        own.start(**{"trainer.val_only": True}).check_architectures(current)
    flip_a_bit(folder / "actor/lora_adapter/adapter_model.safetensors")
    with pytest.raises(LockstepError, match=r"adapter_model.safetensors is not as it was written"):
        convert(folder, "actor", tmp_path / "out", "float32", None, False)


def change_the_position(path):
    path.write_text(path.read_text().replace('"rows_done": 6', '"rows_done": 4'))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: flip_a_bit(folder / "actor/model/__0_0.distcp"), "actor/model/__0_0.distcp is not as"),
        (lambda folder: os.truncate(folder / "critic/optimizer/.metadata", 9), "critic/optimizer/.metadata is not as"),
        (lambda folder: shutil.rmtree(folder / "actor/optimizer"), "cannot be read"),
        (lambda folder: shutil.rmtree(folder / "critic"), "has no critic any more"),
        (lambda folder: (folder / MANIFEST).write_text("{"), "checkpoint.json cannot be read"),
        (lambda folder: change_the_position(folder / MANIFEST), "checkpoint.json is not as it was written"),
        (lambda folder: (folder / MANIFEST).unlink(), "checkpoint.json cannot be read"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_is_used(damage, message, run, caplog):
    own = run()
    first, second = own.save(1), own.save(2)
    damage(second)
    assert own.start().folder == first and f"{second} " in caplog.text and message in caplog.text
    with pytest.raises(LockstepError, match=message):
        own.start(**{"trainer.resume_mode": "resume_path", "trainer.resume_from_path": second})
    damage(first)
    with pytest.raises(LockstepError, match="has no whole checkpoint"):
        own.start()


def test_a_spoilt_marker_and_a_later_format(run):
    own = run()
    folder = own.save(1, 2)
    (own.root / MARKER).write_text("last")
    assert own.start().folder == folder
    (folder / MANIFEST).write_text('{"format_version": 3}')
    with pytest.raises(LockstepError, match="has format 3"):
        own.start()


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_loading_runs_no_code_from_the_index_or_from_an_entry(run, tmp_path):
    own = run()
    shard, folder, sign = own.roles.actor.shards.shard, own.save(1) / "actor", tmp_path / "it ran"
    state = read_tensors(folder / "model")
    (folder / "model/.metadata").write_bytes(pickle.dumps(Runs(sign)))
    torch.distributed.checkpoint.save(state | {next(iter(state)): Runs(sign)}, checkpoint_id=tmp_path / "model")
    for each, message in [(folder, "would call posix.mkdir"), (tmp_path, "would call .*BytesStorageMetadata")]:
        with pytest.raises(LockstepError, match=message):
            storage.load_state(shard, each, ["model"])
    assert not sign.exists()


def test_the_state_of_another_model_is_refused(tiny_model, device, tmp_path):
    def actor(name):
        return build_actor(device, config_with({"model.path": tiny_model(name)}))

    save_shard(actor("mistral"), tmp_path, ["model"])
    with pytest.raises(LockstepError, match=r"of another model.*lm_head.weight"):
        storage.load_state(actor("llama"), tmp_path, ["model"])


def test_pruning_has_a_limit_per_role_and_spares_what_is_not_ours(run):
    own = run(**{"trainer.max_actor_ckpt_to_keep": 2, "trainer.max_critic_ckpt_to_keep": 1})
    own.save(11)
    (own.save(1) / MANIFEST).unlink()
    own.save(2, 9, 10)
    assert (own.steps_with("actor"), own.steps_with("critic")) == ([1, 9, 10, 11], [1, 10, 11])
    assert not (own.root / "global_step_2").exists()


def test_keep_limits_spare_the_steps_of_another_run(run):
    run().save(1, 2)
    own = run(**{"trainer.resume_mode": "disable", "trainer.max_actor_ckpt_to_keep": 1})
    own.save(3, 4)
    assert own.steps_with("actor") == [1, 2, 4]


def test_without_a_marker_the_latest_whole_step_resumes(run):
    own = run()
    whole, damaged = own.save(1, 2), own.save(10)
    (own.root / MARKER).unlink()
    assert own.start().folder == damaged
    flip_a_bit(damaged / "actor/model/__0_0.distcp")
    assert own.start().folder == whole


def test_a_step_that_nothing_asked_for_gives_way_to_the_next_unless_it_is_the_best(run):
    own = run(**{"trainer.keep_best.metric": "val-core/x"})
    own.save(1)
    own.save(2, is_provisional=True)
    own.saver.record(2, Validated({"val-core/x": 1.0}, only_if_best=False))
    own.save(3, 4, is_provisional=True)
    assert own.steps_with("actor") == own.steps_with("critic") == [1, 2, 4]
    own.save(5)
    assert sorted(path.name for path in own.root.glob("global_step_*")) == [f"global_step_{n}" for n in (1, 2, 5)]


@pytest.mark.parametrize(("mode", "limit", "left", "best"), [("max", 1, [2, 4, 6], 4), ("min", None, [1, 3, 5, 6], 5)])
def test_the_best_checkpoints_outlast_the_limits_and_a_resume(mode, limit, left, best, run):
    rule = {"trainer.keep_best.metric": "val-core/x", "trainer.keep_best.count": 2, "trainer.keep_best.mode": mode}
    for step, value in enumerate([0.2, 0.5, 0.4, 0.6, 0.1, 0.5], 1):
        own, metrics = run(**rule, **{"trainer.max_actor_ckpt_to_keep": limit}), {"val-core/x": value}
        if step % 3 == 0 or own.saver.is_among_best(step, metrics):
            own.save(step)
            own.saver.record(step, Validated(metrics, only_if_best=step % 3 > 0))
    assert own.steps_with("actor") == left
    assert (own.root / "best_checkpointed_iteration.txt").read_text() == str(best)


@pytest.mark.parametrize(
    ("file", "advice"),
    [
        ("actor/model_world_size_8_rank_0.pt", "verl.model_merger merge --backend fsdp"),
        ("actor/lora_train_meta.json", "model.path=merged .*lora_adapter_path=merged/lora_adapter"),
        ("actor/dist_ckpt/common.pt", "--backend megatron"),
        ("actor/huggingface/model.safetensors", "model.path=.*global_step_20/actor/huggingface"),
    ],
)
def test_a_checkpoint_of_verls_is_recognised_in_every_mode(file, advice, tmp_path):
    folder = tmp_path / "theirs/global_step_20"
    (folder / file).parent.mkdir(parents=True)
    (folder / file).touch(), (folder / "data.pt").touch(), (folder.parent / MARKER).write_text("20")
    for settings in [
        {"trainer.default_local_dir": folder.parent},
        {"trainer.default_local_dir": folder.parent, "trainer.resume_mode": "disable"},
        {"trainer.default_local_dir": tmp_path / "new", "trainer.resume_from_path": folder},
    ]:
        with pytest.raises(LockstepError, match=f"(?s)a checkpoint of verl's.*{advice}"):
            start_of(config_with(settings))
    with pytest.raises(LockstepError, match="a checkpoint of verl's"):
        convert(folder, "actor", tmp_path / "out", "float32", None, False)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("llama", {}),
        ("mixtral", {}),
        ("mixtral", {"model.lora_rank": 2, "critic.model.lora_rank": 2}),
        ("gpt2", {"model.lora_rank": 2, "critic.model.lora_rank": 2}),
        ("llama", {"model.lora_rank": 2, "critic.model.lora_rank": 2}),
        ("llama", {"actor.checkpoint.save_contents": "[hf_model]"}),
    ],
    ids=str,
)
def test_an_export_equals_the_runs_own_in_the_chosen_precision(model, settings, run, tmp_path):
    folder = run(model, **settings, **{"critic.checkpoint.save_contents": "[model,hf_model]"}).save(1, 2)
    for role, kind, dtype in [("actor", "CausalLM", "bfloat16"), ("critic", "TokenClassification", "float32")]:
        loader = getattr(transformers, f"AutoModelFor{kind}")
        assert convert(folder.parent, role, tmp_path / role, dtype, None, False) == 2
        ours, report = loader.from_pretrained(tmp_path / role, output_loading_info=True)
        expected = load_plain(folder / role / "huggingface", loader).to(getattr(torch, dtype))
        assert not any(report.values())
        torch.testing.assert_close(ours.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "actor").chat_template
    with pytest.raises(LockstepError, match="is in use"):
        convert(folder, "actor", tmp_path / "actor", "float32", None, False)


def test_an_evaluation_writes_nowhere_that_the_training_does(run, tmp_path):
    own = run(**{"trainer.validation_data_dir": tmp_path / "dumps"})
    own.save(1)
    for dumps, is_moved in [("dumps", True), ("other", False)]:
        config = config_with(own.settings | {"trainer.val_only": True, "trainer.validation_data_dir": tmp_path / dumps})
        start = start_of(config)
        trainer = apart_from_training(config.trainer, start)
        assert start.contents == {"actor": {"model"}} and trainer.run_folder.parent == tmp_path / "run-eval"
        assert trainer.validation_data_dir == str(trainer.run_folder / "validation" if is_moved else tmp_path / dumps)


def test_a_folder_is_refused_while_its_run_lives_and_not_after_a_kill(tmp_path):
    holder = "import fcntl, sys; fcntl.flock(file := open(sys.argv[1], 'w'), fcntl.LOCK_EX); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", holder, tmp_path / ".lock"], stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        with pytest.raises(LockstepError, match="Another run is using"), lock.locked(tmp_path):
            pass
        process.kill()
    with lock.locked(tmp_path):
        assert (tmp_path / ".lock").exists()


def test_a_run_on_another_node_is_seen_where_locks_stay_within_a_node(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lock.fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(lock.socket, "gethostname", iter(["first", "second", "second"]).__next__)
    with lock.locked(tmp_path):
        while not (left_by_a_kill := (tmp_path / ".lock").read_text()):
            threading.Event().wait(0.01)
        with pytest.raises(LockstepError, match=f"process {os.getpid()} on first"), lock.locked(tmp_path):
            pass
    (tmp_path / ".lock").write_text(left_by_a_kill)
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.3)
    with lock.locked(tmp_path):
        assert (tmp_path / ".lock").exists()
