import json
import shutil

import pytest

from configs.errors import LockstepError
from tests.support.sessions import config_with
from trainer.checkpoints import MANIFEST, MARKER, Checkpoints
from workers.training import storage
from workers.training.roles import RoleSpec, build_actor


def fake_checkpoint(root, step):
    """The driver's files of format 1, written by hand so that a change of format shows here."""
    folder = root / f"global_step_{step}"
    for part in ("actor/model", "actor/optimizer", "critic/model", "critic/optimizer"):
        (folder / part).mkdir(parents=True)
    learner = {"kl_coefficient": 0.7, "schedule_steps": {"actor": step - 1, "critic": step}}
    manifest = {"format_version": 1, "step": step, "data": {"epoch": 1, "rows_done": 6}, "learner": learner}
    (folder / MANIFEST).write_text(json.dumps(manifest))
    (root / MARKER).write_text(f"{step}\n")
    return folder


def checkpoints_in(root, **settings):
    return Checkpoints(config_with({"trainer.default_local_dir": root, **settings}))


def test_the_three_resume_modes(tmp_path):
    assert checkpoints_in(tmp_path).start.step == 0
    early, _ = fake_checkpoint(tmp_path, 2), fake_checkpoint(tmp_path, 10)
    assert checkpoints_in(tmp_path).start.step == 10
    assert checkpoints_in(tmp_path, **{"trainer.resume_mode": "disable"}).start.step == 0
    by_path = checkpoints_in(tmp_path, **{"trainer.resume_mode": "resume_path", "trainer.resume_from_path": early})
    assert (by_path.start.step, by_path.start.data.rows_done) == (2, 6)


def test_what_a_resume_takes_from_the_checkpoint_and_what_from_the_config(tmp_path):
    fake_checkpoint(tmp_path, 5)
    fixed = checkpoints_in(tmp_path, **{"actor.checkpoint.load_contents": "[model]"}).start.learner
    assert (fixed.kl_coefficient, fixed.schedule_steps) == (0.001, {"critic": 5})
    adaptive = checkpoints_in(tmp_path, **{"algorithm.kl_ctrl.type": "adaptive"}).start.learner
    assert (adaptive.kl_coefficient, adaptive.schedule_steps) == (0.7, {"actor": 4, "critic": 5})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / MANIFEST).unlink(), "is not a Lockstep checkpoint"),
        (lambda folder: (folder / MANIFEST).write_text('{"format_version": 2}'), "has format 2"),
        (lambda folder: shutil.rmtree(folder / "critic"), "has no critic/model"),
        (lambda folder: (folder.parent / MARKER).write_text("last"), "must hold a step number"),
    ],
)
def test_a_checkpoint_that_cannot_be_resumed_is_refused_before_anything_loads(damage, message, tmp_path):
    damage(fake_checkpoint(tmp_path, 5))
    with pytest.raises(LockstepError, match=message):
        checkpoints_in(tmp_path)


def test_pruning_has_a_limit_per_role_and_spares_what_is_not_ours(tmp_path):
    for step in (1, 2, 9, 10, 11):
        fake_checkpoint(tmp_path, step)
    (tmp_path / "global_step_1" / MANIFEST).unlink()
    checkpoints_in(tmp_path, **{"trainer.max_actor_ckpt_to_keep": 2, "trainer.max_critic_ckpt_to_keep": 1})._prune(10)
    left = {
        role: sorted(int(path.parent.name[12:]) for path in tmp_path.glob(f"*/{role}")) for role in ("actor", "critic")
    }
    assert left == {"actor": [1, 9, 10, 11], "critic": [1, 10, 11]}
    assert not (tmp_path / "global_step_2").exists()


def test_the_state_of_another_model_is_refused(tiny_model, device, tmp_path):
    def actor(name):
        return build_actor(device, RoleSpec(config_with({"model.path": tiny_model(name)}), 64, 0))

    storage.save_state(actor("mistral"), tmp_path, ["model"])
    with pytest.raises(LockstepError, match=r"of another model.*lm_head.weight"):
        storage.load_state(actor("llama"), tmp_path, ["model"])
