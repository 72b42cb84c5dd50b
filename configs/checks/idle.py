"""Which keys belong to something that is switched off."""

from collections.abc import Iterator

from configs.checks.algorithm import idle_algorithm_keys
from configs.schema import Config, PoolConfig, ServerConfig
from configs.schema.setting import keys_of
from configs.sections import ACTOR, MODEL, REFERENCE, ROLLOUT

_LORA_KEYS = ("lora_alpha", "lora_init", "target_modules", "exclude_modules")


def pool_sections(config: Config) -> list[tuple[str, PoolConfig]]:
    roles = config.actor_rollout_ref
    return [(ROLLOUT, roles.rollout), (REFERENCE, roles.ref), ("critic", config.critic)]


def is_idle(config: Config, path: str) -> bool:
    switches = [(is_off, prefixes) for is_off, _, prefixes in idle_keys(config)]
    return any(is_off and path.startswith(tuple(prefixes)) for is_off, prefixes in [*switches, *_unread(config)])


def _unread(config: Config) -> Iterator[tuple[bool, list[str]]]:
    """Those that launch scripts set as a matter of course, or that the reward's own checks report."""
    roles = config.actor_rollout_ref
    reward = config.reward
    yield not config.uses_critic, ["critic."]
    yield not config.uses_reference, [f"{REFERENCE}."]
    yield not reward.reward_model.enable and not reward.judge.url, ["reward.reward_model."]
    yield not reward.reward_kwargs.overlong_buffer_cfg.enable, ["reward.reward_kwargs.overlong_buffer_cfg."]
    for prefix, limits in [
        (f"{ACTOR}.ppo", roles.actor.pass_limits),
        ("critic.ppo", config.critic.pass_limits),
        (f"{REFERENCE}.log_prob", roles.ref.pass_limits),
        (f"{ROLLOUT}.log_prob", roles.rollout.pass_limits),
    ]:
        yield limits.tokens is None, [f"{prefix}_max_token_len_per_gpu"]


def idle_keys(config: Config) -> list[tuple[bool, str, list[str]]]:
    """Whether something is off, why, and how the keys that belong to it begin."""
    rollout = config.actor_rollout_ref.rollout
    is_greedy = rollout.val_kwargs.sampling_temperature == 0
    has_tools = rollout.multi_turn.tool_config_path or rollout.multi_turn.function_tool_path
    models = [(MODEL, config.actor_rollout_ref.model), ("critic.model", config.critic.model)]
    for_servers = [key.path for key in keys_of(ServerConfig(), ROLLOUT)]
    if rollout.enable_resource_pool:  # There the embedded engine is sent its weights in buckets too.
        for_servers = [f"{path}.backend" if path.endswith("checkpoint_engine") else path for path in for_servers]
    return [
        (rollout.name == "embedded", "the engine is embedded", for_servers),
        *idle_algorithm_keys(config),
        *[(not model.uses_lora, "LoRA is off", [f"{path}.{name}" for name in _LORA_KEYS]) for path, model in models],
        *[
            (
                bool(model.lora_adapter_path),
                "the adapter has its own",
                [f"{path}.{name}" for name in (*_LORA_KEYS, "lora_rank")],
            )
            for path, model in models
        ],
        (rollout.name != "embedded", "the servers batch requests as they come", ["trainer.deterministic"]),
        (not config.trainer.keep_best.metric, "it has no metric", ["trainer.keep_best."]),
        (
            not config.uses_critic,
            "there is no critic",
            [
                "critic.optim.",
                "critic.cliprange_value",
                "critic.model.lora_rank",
                "critic.enable_resource_pool",
                "critic.tensor_",
                "critic.pipeline_",
            ],
        ),
        (not rollout.narrows_sampling, "neither top_p nor top_k narrows the sampling", [f"{ROLLOUT}.replay_top_p"]),
        *[
            (
                not own.enable_resource_pool,
                "enable_resource_pool is false",
                [f"{path}.nnodes", f"{path}.n_gpus_per_node"],
            )
            for path, own in pool_sections(config)
        ],
        (not config.uses_reference, "there is no reference", ["actor_rollout_ref.ref.enable_resource_pool"]),
        (not has_tools, "there are no tools", [f"{ROLLOUT}.multi_turn.enable"]),
        (is_greedy, "validation is greedy", [f"{ROLLOUT}.val_kwargs.top_"]),
    ]
