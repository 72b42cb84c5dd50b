"""Checks on the estimator, the loss, group filtering and rollout correction."""

from collections.abc import Iterator, Mapping

from configs.checks.switch import Switch
from configs.schema import Config
from configs.sections import ACTOR, ROLLOUT

_CORRECTION = "algorithm.rollout_correction"
_BY_GROUP = ("grpo", "rloo", "reinforce_plus_plus_baseline", "opo", "gpg", "gdpo")
# By how a key begins, the built-in estimators and losses that read it.
_ESTIMATORS_READING = {
    "algorithm.gamma": ("gae", "reinforce_plus_plus"),
    "algorithm.lam": ("gae",),
    "algorithm.norm_adv_by_std_in_grpo": ("grpo", "grpo_passk", "gdpo"),
    "algorithm.gdpo_": ("gdpo",),
    "algorithm.estimator_kwargs": (),
}
_CLIPPING_LOSSES = ("vanilla", "gspo", "cispo", "geo_mean", "dppo_tv", "dppo_kl")
_LOSSES_READING = {
    f"{ACTOR}.tau_": ("sapo",),
    f"{ACTOR}.clip_ratio_c": ("vanilla", "dppo_tv", "dppo_kl"),
    f"{ACTOR}.clip_ratio_low": _CLIPPING_LOSSES,
    f"{ACTOR}.clip_ratio_high": _CLIPPING_LOSSES,
}


def algorithm_problems(config: Config) -> Iterator[str]:
    if config.uses_rewards:
        yield from _policy_loss_problems(config)
    if not config.trainer.val_only:
        yield from _sampling_problems(config)
    for reading in ("weight_range", "rules"):
        try:
            getattr(config.algorithm.rollout_correction, reading)
        except ValueError as error:
            yield f"{_CORRECTION}.{error}."


def _policy_loss_problems(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    correction = config.algorithm.rollout_correction
    name = algorithm.adv_estimator
    keys = algorithm.gdpo_reward_keys
    weights = algorithm.gdpo_reward_weights
    if name == "gae" and not config.uses_critic:
        yield "algorithm.adv_estimator=gae needs a critic, but critic.enable is false. Use grpo, or enable it."
    if config.trainer.critic_warmup > 1 and not config.uses_critic:
        yield "trainer.critic_warmup would hold the actor back, but there is no critic to warm up. Set it to 0."
    if name == "grpo_passk" and config.actor_rollout_ref.rollout.n < 2:
        yield f"algorithm.adv_estimator=grpo_passk compares the best two responses. Set {ROLLOUT}.n to 2 or more."
    if name == "gdpo" and not keys:
        yield "algorithm.adv_estimator=gdpo needs algorithm.gdpo_reward_keys: the reward's extras to use."
    if name == "gdpo" and weights and len(weights) != len(keys):
        yield f"algorithm.gdpo_reward_weights has {len(weights)} value(s) for {len(keys)} gdpo_reward_keys."
    if name == "gdpo" and algorithm.use_kl_in_reward:
        yield f"gdpo reads only extras, so algorithm.use_kl_in_reward would do nothing. Use {ACTOR}.use_kl_loss."
    filtering = algorithm.filter_groups
    if filtering.enable and filtering.metric == "seq_final_reward" and algorithm.use_kl_in_reward:
        yield "algorithm.filter_groups.metric=seq_final_reward would keep all groups, as KL varies. Use seq_reward."
    loss = config.actor_rollout_ref.actor.policy_loss.loss_mode
    if correction.reinforces and loss not in ("vanilla", "gpg"):
        yield f"{_CORRECTION}.loss_type=reinforce takes the place of {ACTOR}.policy_loss.loss_mode. Set only one."


def _sampling_problems(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    rollout = config.actor_rollout_ref.rollout
    if config.uses_rewards and algorithm.adv_estimator in _BY_GROUP and rollout.n * config.data.train_batch_size == 1:
        yield f"{algorithm.adv_estimator} has nothing to compare a step's only response with. Raise {ROLLOUT}.n."
    if algorithm.filter_groups.enable and rollout.n == 1:
        yield f"algorithm.filter_groups would keep every group of one. Set {ROLLOUT}.n to 2 or more."
    if algorithm.curriculum.enable and rollout.n == 1:
        yield f"algorithm.curriculum looks for scores that differ within a group. Set {ROLLOUT}.n to 2 or more."
    if algorithm.rollout_correction.is_on and rollout.narrows_sampling and not rollout.replay_top_p:
        replay = "" if rollout.name == "vllm" else f", or {ROLLOUT}.replay_top_p=true"
        cause = ", which long_tail.mode=partial needs," if rollout.long_tail.mode == "partial" else ""
        yield (
            f"{_CORRECTION}{cause} would take what top_p or top_k leaves out for a gap between engine and trainer. "
            f"Set {ROLLOUT}.top_p=1 and top_k=-1{replay}."
        )


def algorithm_switches(config: Config) -> Iterator[Switch]:
    actor = config.actor_rollout_ref.actor
    algorithm = config.algorithm
    correction = algorithm.rollout_correction
    loss = actor.policy_loss.loss_mode
    if correction.reinforces:
        loss = "gpg"
    yield Switch(not actor.use_kl_loss, "use_kl_loss is false", [f"{ACTOR}.kl_loss_"])
    yield Switch(not algorithm.use_kl_in_reward, "use_kl_in_reward is false", ["algorithm.kl_"])
    yield from _choice_switches("estimator", algorithm.adv_estimator, _ESTIMATORS_READING)
    yield from _choice_switches("loss", loss, _LOSSES_READING)
    yield Switch(not actor.users_losses, f"the loss is {loss} and there are no extra_terms", [f"{ACTOR}.loss_kwargs"])
    yield Switch(not algorithm.filter_groups.enable, "filter_groups.enable is false", ["algorithm.filter_groups."])
    yield Switch(not algorithm.curriculum.enable, "curriculum.enable is false", ["algorithm.curriculum."])
    weighing = f"{_CORRECTION}.rollout_is_" if correction.rollout_is is None else f"{_CORRECTION}.rollout_is"
    yield Switch(
        not correction.weighs, "rollout_is is null, or a bypass with ppo_clip has the weight in its ratio", [weighing]
    )
    yield Switch(not correction.rollout_rs, "rollout_rs is null", [f"{_CORRECTION}.rollout_rs_"])
    yield Switch(not correction.bypass_mode, "bypass_mode is false", [f"{_CORRECTION}.loss_type"])


def _choice_switches(kind: str, chosen: str, readers_by_prefix: Mapping[str, tuple[str, ...]]) -> Iterator[Switch]:
    if ":" in chosen:  # A user's own function may read any key.
        return
    for prefix, readers in readers_by_prefix.items():
        yield Switch(chosen not in readers, f"the {kind} is {chosen}", [prefix])


def algorithm_warnings(config: Config) -> Iterator[str]:
    name = config.algorithm.adv_estimator
    rollout = config.actor_rollout_ref.rollout
    if config.uses_rewards and name in _BY_GROUP and rollout.n == 1:
        yield f"{name} with {ROLLOUT}.n=1 compares each response with the whole batch. For groups, set n to 2 or more."
