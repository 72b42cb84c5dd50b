import ast
import dataclasses
import functools
import re
import subprocess
import sys
from pathlib import Path

import hydra
import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from configs.checks import check_config
from configs.compose import compose, load_config
from configs.errors import LockstepError
from configs.generate import generated_files
from configs.keys import KEYS
from configs.leaves import leaves_of
from configs.schema import DERIVED_DEFAULTS, Config, PassLimits
from configs.verl.translate import answer_for
from tests.support.sessions import config_with

ROOT = Path(__file__).parents[2]
RUNNABLE = {"model.path": "m", "data.train_files": "t.jsonl"}


def test_the_yaml_and_the_pages_of_keys_are_what_the_schema_generates():
    for path, text in generated_files().items():
        assert path.read_text() == text, "run: python -m configs.generate"
    assert load_config() == Config()


def test_every_section_instantiates_alone_and_is_frozen():
    tree = compose([], None, "ppo_trainer").tree
    for key in KEYS.values():
        if key.is_section:
            section = hydra.utils.instantiate(OmegaConf.select(tree, key.path))
            assert type(section) is key.type
            with pytest.raises(dataclasses.FrozenInstanceError):
                section.anything = 1


def test_every_key_is_read_somewhere():
    """By the run itself: a check or a warning that names a key does not count."""
    packages = ("configs", "reward", "rollout", "trainer", "workers")
    files = [path for package in packages for path in (ROOT / package).rglob("*.py") if "checks" not in path.parts]
    nodes = (node for path in files for node in ast.walk(ast.parse(path.read_text())))
    read = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    leaders = {default[2:-1] for default in DERIVED_DEFAULTS.values()}
    unread = {key.path for key in KEYS.values() if key.name not in read and not key.is_section} - leaders
    for_agents = {path for path in unread if path.endswith("rollout.custom")}
    answered = {path for path in unread if answer_for(path, "any")}
    assert unread - for_agents - answered == set()


@pytest.mark.parametrize("recipe", sorted(path.stem for path in (ROOT / "configs/recipes").glob("*.yaml")))
def test_recipes_pass_the_checks(recipe, caplog):
    check_config(load_config(config_name=f"recipes/{recipe}"))
    assert not caplog.messages


def test_keys_follow_the_ones_that_they_default_to():
    config = config_with(
        {"trainer.seed": 7, "data.seed": None, "model.path": "m", "actor.clip_ratio": 0.3, "actor.clip_ratio_high": 0.4}
    )
    roles = config.actor_rollout_ref
    assert config.data.seed == roles.rollout.seed == roles.actor.data_loader_seed == config.critic.data_loader_seed == 7
    assert config.critic.model.path == roles.model.tokenizer_path == "m"
    assert (roles.actor.clip_ratio_low, roles.actor.clip_ratio_high) == (0.3, 0.4)
    assert config_with({"actor.ppo_max_token_len_per_gpu": 9}).critic.pass_limits == PassLimits(32768, None)
    by_rows = config_with({"actor.use_dynamic_bsz": False, "actor.ppo_micro_batch_size_per_gpu": 4})
    assert by_rows.critic.pass_limits == by_rows.actor_rollout_ref.ref.pass_limits == PassLimits(None, 4)


def test_overrides_as_verl_scripts_write_them():
    config = load_config(
        [
            "data.train_files=['a b.parquet', 'c.parquet']",
            "data.val_files=v.parquet",
            "data.shuffle=False",
            "+trainer.total_epochs=2",
            "trainer.total_epochs=3",
            "trainer.logger=wandb",
            "trainer.experiment_name=2024",
            "+data.apply_chat_template_kwargs.enable_thinking=False",
            "ray_kwargs.ray_init.runtime_env.env_vars.A=b",
        ]
    )
    assert (config.data.train_files, config.data.val_files) == (("a b.parquet", "c.parquet"), ("v.parquet",))
    assert (config.data.shuffle, config.trainer.total_epochs, config.trainer.logger) == (False, 3, ("wandb",))
    assert config.trainer.default_local_dir == "checkpoints/lockstep/2024"
    assert config.data.apply_chat_template_kwargs == {"enable_thinking": False}
    assert config.ray_kwargs.ray_init["runtime_env"] == {"env_vars": {"A": "b"}}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.totl_epochs=1", "unknown key trainer.totl_epochs. Did you mean trainer.total_epochs?"),
        ("+trainer.totl_epochs=1", "Did you mean trainer.total_epochs?"),
        ("++actor_rollout_ref.actor.lr=1", "Did you mean actor_rollout_ref.actor.optim.lr?"),
        ("fsdp_config.optimizer_streaming=true", "Did you mean actor_rollout_ref.actor.fsdp_config.optimizer_str"),
        ("trainer={sead: 1}", "unknown key trainer.sead. Did you mean trainer.seed?"),
        ("trainer.precision=fp16", "trainer.precision must be one of auto, fp32, bf16, but got 'fp16'."),
        ("data.train_batch_size=0", "data.train_batch_size must be at least 1"),
        ("data.train_batch_size=1.5", "must be a whole number"),
        ("data.train_batch_size=true", "must be a whole number"),
        ("data.shuffle=yes", "must be true or false"),
        ("critic.optim.lr=nan", "must be a number"),
        ("critic.optim.betas=[0.9]", "must be a list of 2 values"),
        ("critic=3", "critic is a section"),
        ("actor_rollout_ref=[]", "actor_rollout_ref is a section"),
        ("actor_rollout_ref.actor=3", "actor_rollout_ref.actor is a section"),
        ("data._target_=os.system", "data._target_ must be configs.schema.DataConfig"),
        ("trainer.seed=${nowhere}", "trainer.seed cannot be resolved"),
        ("trainer.seed=1,2", "gives several values"),
        ("trainer.seed", "cannot read the override"),
    ],
)
def test_a_bad_override_is_named(override, message):
    with pytest.raises(LockstepError, match=re.escape(message)):
        load_config([override])


def test_all_bad_values_are_reported_at_once_and_each_once():
    with pytest.raises(LockstepError) as error:
        load_config(["trainer.seed=-1", "algorithm.gamma=2"])
    assert [line.split()[0] for line in str(error.value).splitlines()] == ["algorithm.gamma", "trainer.seed"]


@given(
    st.sampled_from(sorted(KEYS)), st.text(max_size=8) | st.sampled_from(["null", "[]", "{}", "???", "inf", "[[1]]"])
)
def test_any_override_changes_only_its_key_or_is_refused_by_name(key, text):
    try:
        config = load_config([f"{key}={text}"])
    except LockstepError as error:
        assert key in str(error)
        return
    defaults = default_leaves()
    changed = [path for path, value in leaves_of(dataclasses.asdict(config)).items() if value != defaults.get(path)]
    assert [path for path in changed if not path.startswith(key) and path not in DERIVED_DEFAULTS] == []


@functools.cache
def default_leaves():
    return leaves_of(dataclasses.asdict(load_config()))


def another_value(key):
    """One that is valid and not the default, or None if the key's type is not a simple one."""
    if key.type is bool:
        return not key.default
    if key.type in (str, str | None):
        return f"text-for-{key.name}"
    if key.type is int:
        return key.default + 1
    if key.type is float:
        return key.default / 2 or 0.25
    return None


def test_an_override_of_each_simple_key_arrives():
    wanted = {path: another_value(key) for path, key in KEYS.items()}
    del wanted["trainer.supervised"]  # It sets the keys of RL aside.
    wanted = {path: value for path, value in wanted.items() if value is not None and not answer_for(path, value)}
    arrived = leaves_of(dataclasses.asdict(load_config([f"{path}={value}" for path, value in wanted.items()])))
    assert len(wanted) > 200 and {path: arrived[path] for path in wanted} == wanted


def test_an_older_spelling_acts_unless_it_disagrees():
    config = load_config(["custom_reward_function.path=a.py", "+custom_reward_function.reward_kwargs.x=1"])
    assert dataclasses.astuple(config.reward.custom_reward_function) == ("a.py", "compute_score", {"x": 1}, None)
    with pytest.raises(LockstepError, match="they disagree"):
        load_config(["custom_reward_function.path=a.py", "reward.custom_reward_function.path=b.py"])


@pytest.mark.parametrize("inherits", ["", "defaults: [ppo_trainer, _self_]\n"])
def test_a_users_yaml_with_or_without_inheriting(inherits, tmp_path, monkeypatch):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/mine.yaml").write_text(
        inherits + "reward:\ncustom_reward_function: {path: a.py}\ntrainer: {seed: 5}\ncritic: {optim: {lr: 1e-3}}\n"
    )
    monkeypatch.chdir(tmp_path)
    config = load_config(["data.shuffle=false"], "conf", "mine.yaml")
    assert (config.data.seed, config.critic.optim.lr, config.data.shuffle) == (5, 1e-3, False)


@pytest.mark.parametrize(
    ("text", "message"),
    [("trainer: {sed: 5}", "Did you mean trainer.seed"), ("a: [", r"not valid YAML.*mine.yaml"), (None, "mine")],
)
def test_a_bad_yaml_is_named(text, message, tmp_path):
    if text:
        (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(LockstepError, match=message):
        load_config([], str(tmp_path), "mine")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.path": "''"}, "actor_rollout_ref.model.path is not set"),
        ({"trainer.test_freq": 1}, "data.val_files is not set"),
        ({"trainer.rollout_data_dir": "a", "trainer.validation_data_dir": "./a/"}, "must differ"),
        ({"model.custom_chat_template": "chat.jinja"}, "never reads messages"),
        ({"ray_kwargs.ray_init.runtime_env": "env.yaml"}, "runtime_env must be a mapping"),
        ({"critic.enable": False}, "needs a critic"),
        ({"rollout.tensor_model_parallel_size": 2}, "one replica per device"),
        ({"actor.use_dynamic_bsz": False}, "actor.ppo_micro_batch_size_per_gpu must be set"),
        ({"algorithm.adv_estimator": "grpo_passk"}, "n to 2 or more"),
        ({"algorithm.adv_estimator": "grpo", "data.train_batch_size": 1}, "nothing to compare"),
        ({"algorithm.filter_groups.enable": True}, "every group of one"),
        ({"algorithm.curriculum.enable": True}, "scores that differ within a group"),
        ({"algorithm.rollout_correction.rollout_is": "token", "rollout.top_p": 0.9}, "or .*replay_top_p=true"),
        ({"algorithm.rollout_correction.bypass_mode": True, "rollout.top_k": 5}, "top_k=-1"),
        ({"algorithm.adv_estimator": "gdpo"}, "needs algorithm.gdpo_reward_keys"),
        ({"algorithm.rollout_correction.rollout_rs": "token_k4"}, "the rules are token_k1"),
        ({"algorithm.rollout_correction.rollout_rs": "token_k1"}, "rollout_rs_threshold needs one value"),
        ({"algorithm.rollout_correction.rollout_is_threshold": "'3_2'"}, "or lo_hi such as"),
        ({"data.train_weights": "[1,2]"}, r"2 value\(s\) for 1 data.train_files"),
        ({"trainer.keep_best.metric": "val-core/x"}, "needs validation"),
        ({"trainer.resume_from_path": "x"}, "go together"),
    ],
)
def test_settings_that_contradict_each_other(settings, message):
    with pytest.raises(LockstepError, match=message):
        check_config(config_with({**RUNNABLE, **settings}))


def test_a_key_of_something_that_is_off_is_listed(caplog):
    check_config(
        config_with(
            {**RUNNABLE, "actor.kl_loss_coef": 0.1, "rollout.enable_chunked_prefill": False, "algorithm.lam": 0.9}
        )
    )
    assert [message.rpartition(" ")[2] for message in caplog.messages if message.startswith("No effect")] == [
        "actor_rollout_ref.rollout.enable_chunked_prefill.",
        "actor_rollout_ref.actor.kl_loss_coef.",
    ]


def test_grpo_with_one_sample_gets_a_warning(caplog):
    check_config(config_with({**RUNNABLE, "algorithm.adv_estimator": "grpo"}))
    assert "with the whole batch" in caplog.text


def test_help_and_cfg_need_neither_torch_nor_ray(tmp_path):
    def output(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "trainer.main_ppo_sync", *arguments]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        assert not re.search(r"\| +(torch|ray|wandb)$", process.stderr, re.MULTILINE)
        return process.stdout

    assert "ppo_mini_batch_size: 256" in output("--help")
    assert OmegaConf.create(output("trainer.seed=3", "--cfg", "job", "--resolve")).data.seed == 3
    assert not list(tmp_path.iterdir())


def test_a_config_that_does_not_exist_gets_the_list_of_recipes():
    with pytest.raises(LockstepError, match=r"there is no arithmetic_grpo\. .*recipes/arithmetic_grpo, "):
        load_config(config_name="arithmetic_grpo")
