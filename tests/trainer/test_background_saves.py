"""What may happen while real roles on one device have a checkpoint on its way to the disk."""

import json
import shutil
import threading
import weakref

import pytest
import torch

from configs.errors import LockstepError
from tests.support.command import read_tensors
from tests.support.saving import Run
from trainer.checkpoints.keeping import BEST_MARKER, RECORD, Validated
from workers.cluster.processes import memory
from workers.cluster.waiting import patience
from workers.training import snapshot, storage


@pytest.fixture
def run(tiny_model, device, tmp_path):
    return lambda **settings: Run(tmp_path / "run", tiny_model(), device, settings)


@pytest.fixture
def disk(monkeypatch):
    """The ranks write only while it is set."""
    is_open, write = threading.Event(), snapshot.Snapshot.write
    monkeypatch.setattr(snapshot.Snapshot, "write", lambda own: is_open.wait() and write(own))
    yield is_open
    is_open.set()


def live_state(run):
    return {
        (name, content): {
            key: (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).clone()
            for key, tensor in storage.live_state(role.shards.shard, content).items()
        }
        for name, role in run.roles.trained.items()
        for content in storage.STATES
    }


def saved_state(folder):
    return {path.parts[-3:-1]: read_tensors(path.parent) for path in folder.glob("*/*/.metadata")}


def test_a_checkpoint_is_of_its_own_step_and_appears_whole(run, disk):
    own = run(**{"trainer.max_actor_ckpt_to_keep": 1})
    disk.set(), own.save(1), disk.clear()
    progress = own.begin_save(2)
    expected = live_state(own)
    own.update()
    progress.metrics["later"] = 1
    own.saver.check()
    assert own.steps_with("actor") == [1] and own.start().progress.step == own.saver.latest == 1
    disk.set(), own.saver.wait()
    assert own.steps_with("actor") == [2] and own.start().progress.metrics == {"a": 1.5}
    torch.testing.assert_close(saved_state(own.start().folder), expected, atol=0, rtol=0)
    assert not list(own.root.glob(".saving*"))


def test_the_copy_is_freed_when_it_is_written(run, tmp_path):
    shard = run().roles.actor.shards.shard
    taken = snapshot.Snapshot(shard.device, shard, tmp_path, storage.STATES, 1)
    copies = [weakref.ref(tensor) for part in taken._parts for tensor in part.tensors.values()]
    assert copies and all(each() is not None for each in copies)
    taken.write()
    assert all(each() is None for each in copies)


def test_without_room_for_a_copy_the_step_waits_for_the_write(run, disk, monkeypatch):
    monkeypatch.setattr(snapshot, "free_host_memory", lambda: 1000)
    with pytest.raises(LockstepError, match=r"still waits for the actor's rank 0\."):
        run(**{"trainer.save_timeout": 0.2}).begin_save(1)
    disk.set()
    own = run()
    own.begin_save(2)
    expected = live_state(own)
    own.update(), own.saver.wait()
    torch.testing.assert_close(saved_state(own.start().folder), expected, atol=0, rtol=0)


def test_a_validation_that_ends_first_goes_into_the_checkpoint_and_counts_for_the_next(run, disk):
    own = run(**{"trainer.keep_best.metric": "val-core/x", "trainer.max_actor_ckpt_to_keep": 1})
    own.begin_save(1)
    own.saver.record(1, Validated({"val-core/x": 0.5}, only_if_best=True))
    assert not (own.root / BEST_MARKER).exists()
    disk.set()
    assert not own.saver.is_among_best(2, {"val-core/x": 0.4})
    assert json.loads((own.root / "global_step_1" / RECORD).read_text())["metrics"] == {"val-core/x": 0.5}
    own.save(2, 3)
    assert own.steps_with("actor") == [1, 3] and (own.root / BEST_MARKER).read_text() == "1"


def test_a_write_that_fails_gives_its_cause_at_the_next_save(run, disk):
    own = run()
    disk.set(), own.save(1), disk.clear()
    own.begin_save(2)
    shutil.rmtree(next(own.root.glob(".saving*/critic/optimizer")))
    disk.set()
    with pytest.raises(LockstepError, match=r"(?s)save \S+_2,.*_1 is whole.*critic/optimizer.*No such file"):
        own.begin_save(3)
    assert own.steps_with("actor") == [1] and not list(own.root.glob(".saving*"))


def test_a_write_that_hangs_is_named_and_given_up_for_good(run, disk, monkeypatch, caplog):
    monkeypatch.setattr(patience, "seconds", 0.01)
    own = run(**{"trainer.save_timeout": 2})
    own.begin_save(1)
    background = own.saver._writing._background
    ranks = "the actor's rank 0 and the critic's rank 0"
    with caplog.at_level("INFO", "lockstep"), pytest.raises(LockstepError, match=f"save_timeout=2 s.* for {ranks}"):
        own.saver.wait()
    assert f"s so far, on {ranks}" in caplog.text
    disk.set()
    assert "given up" in str(background.exception()) and own.steps_with("actor") == []


@pytest.mark.parametrize(
    ("line", "folder", "limit", "counts"),
    [
        ("0::/job/task", "job", "memory.max", "anon 300\nfile 500\nshmem 100"),
        ("4:memory:/job/task", "memory", "memory.limit_in_bytes", "total_cache 500\ntotal_rss 300\ntotal_shmem 100"),
    ],
    ids=["v2", "v1"],
)
def test_the_room_for_a_copy_is_within_a_jobs_limit(line, folder, limit, counts, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "own")
    (tmp_path / "own").write_text(line), (tmp_path / folder).mkdir()
    (tmp_path / folder / "memory.stat").write_text(counts), (tmp_path / folder / limit).write_text("1000")
    assert memory.free_host_memory() == 600
