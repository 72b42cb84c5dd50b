"""The rows for keys that act under another name, and for the values of those keys that need no action."""

from collections.abc import Callable
from typing import Any

from configs.sections import ACTOR, CRITIC, MODEL, REFERENCE, ROLLOUT
from configs.verl.answers import Acts, Answer, Lookup, NoEffect, spelled_out
from configs.verl.patterns import BACKENDS, COMPUTE_DTYPES, FSDP, MODELS, ROLES, TRAINED, TRAINED_FSDP, TURBO

_CONTEXT_SIZES = (
    f"{FSDP}.ulysses_sequence_parallel_size",
    f"{TURBO}.ulysses_parallel_size",
    f"{ROLES}.megatron.context_parallel_size",
    f"{ROLES}.veomni.ulysses_parallel_size",
    f"{ROLES}.torchtitan.context_parallel_size",
    f"{ROLES}.engine.cp",
)
_COMPILE_SWITCHES = (
    f"{ROLES}.use_torch_compile",
    *(f"{ROLES}.{backend}.use_torch_compile" for backend in spelled_out(BACKENDS)),
)
_HOST_OPTIMIZERS = (
    f"{TRAINED_FSDP}.offload_policy",
    f"{TRAINED}.torchtitan.offload_policy",
    f"{TRAINED}.veomni.enable_fsdp_offload",
    f"{TRAINED}.optim.override_optimizer_config.optimizer_cpu_offload",
)
_OTHER_LOGGERS = ("file", "mlflow", "swanlab", "clearml", "trackio", "vemlp_wandb")
_SCHEDULES = {"veomni": "cosine", "automodel": "cosine", "torchtitan": "linear"}
_LONG_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_MEGATRON_LAYERS = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}


def _per_device(role: str) -> Callable[[Any, Lookup], int]:
    def convert(total: Any, lookup: Lookup) -> int:
        devices = lookup("trainer.nnodes") * (lookup("trainer.n_gpus_per_node") or 1)
        sharing = lookup(f"{role}.tensor_model_parallel_size") * lookup(f"{role}.pipeline_model_parallel_size")
        sharing *= lookup(f"{role}.ulysses_sequence_parallel_size")
        data_parallel_size = max(devices // sharing, 1)
        return int(-(-total // data_parallel_size))  # Rounded up.

    return convert


def _layer_names(names: Any, _: Lookup) -> Any:
    if not isinstance(names, list):
        return names
    ours = []
    for name in names:
        ours += _MEGATRON_LAYERS.get(name, [name])
    return ours


def _share_of(rate: str) -> Callable[[Any, Lookup], float]:
    return lambda value, lookup: float(value / (lookup(rate) or 1))


def _megatron_lora(model: str) -> Callable[[Any], dict[str, Any]]:
    return lambda rank: {f"{model}.lora_alpha": 32, f"{model}.lora_init": "xavier"}


def _each_epoch(name: str) -> Callable[[Any], dict[str, Any]]:
    return lambda _: {f"trainer.{name}_freq": 1}


SPELLINGS: list[Answer] = [
    Acts(
        "model_engine",
        "actor.optim.lr_scheduler_type",
        only=tuple(_SCHEDULES),
        values=_SCHEDULES,
        also=lambda backend: {f"{CRITIC}.optim.lr_scheduler_type": _SCHEDULES[backend.lower()]},
        clash="yields",
        note="That is this backend's default, for the critic too. A schedule that you set replaces it",
    ),
    Acts("custom_reward_function.*", "reward.custom_reward_function.*"),
    Acts("{sandbox_fusion,reward_model.sandbox_fusion}.*", "reward.sandbox_fusion.*"),
    Acts("reward_model.reward_manager", "reward.reward_manager.name"),
    Acts("reward_manager.*", "reward.reward_manager.*"),
    Acts("reward_model.num_workers", "reward.num_workers"),
    Acts("reward_model.reward_kwargs.*", "reward.reward_kwargs.*"),
    Acts(
        "{reward,reward_model}.overlong_buffer.*",
        "reward.reward_kwargs.overlong_buffer_cfg.*",
        also=lambda _: {"reward.reward_manager.name": "dapo"},
    ),
    Acts(
        "reward_model.reward_loop_{source,module_path,class_name}",
        "reward.reward_manager.{source,module.path,module.name}",
    ),
    Acts("reward_model.model.{path,trust_remote_code}", "reward.reward_model.{model_path,trust_remote_code}"),
    Acts(
        "reward_model.{enable,enable_resource_pool,n_gpus_per_node,nnodes,model_path,rollout.*}",
        "reward.reward_model.{enable,enable_resource_pool,n_gpus_per_node,nnodes,model_path,rollout.*}",
    ),
    Acts(
        "reward.reward_manager.name",
        "reward.reward_manager.name",
        only=("prime", "remote", "rate_limited"),
        values=dict.fromkeys(["prime", "remote", "rate_limited"], "naive"),
        note="Scoring always runs in reward.num_workers processes, with no limit on its rate",
    ),
    Acts(
        "algorithm.adv_estimator",
        "algorithm.adv_estimator",
        only=("grpo_vectorized", "rloo_vectorized"),
        values={"grpo_vectorized": "grpo", "rloo_vectorized": "rloo"},
    ),
    Acts("{actor,critic}.freeze_vision_tower", "{model,critic.model}.freeze_vision_tower"),
    Acts(
        "trainer.v1.trainer_mode",
        "rollout.long_tail.mode",
        only=("colocate_async",),
        values={"colocate_async": "partial"},
        also=lambda _: {f"{ROLLOUT}.long_tail.max_off_policy_strategy": "drop"},
    ),
    Acts("trainer.v1.colocate_async.num_warmup_batches", "rollout.long_tail.extra_ratio"),
    Acts(
        "trainer.v1.sampler.max_off_policy_{threshold,strategy}",
        "rollout.long_tail.max_off_policy_{threshold,strategy}",
    ),
    Acts("data.gen_batch_size", "algorithm.filter_groups.gen_batch_size"),
    Acts("rollout.name", "rollout.name", only=("hf",), values={"hf": "embedded"}),
    Acts("rollout.dtype", "rollout.dtype", only=tuple(_LONG_DTYPES), values=_LONG_DTYPES),
    NoEffect("trainer.resume_from_path", "that is the default", only=(False,)),
    NoEffect("trainer.resume_from_path", "that is the folder of all runs, and no checkpoint", only=("checkpoints/",)),
    Acts(
        "rollout.checkpoint_engine.backend",
        "rollout.checkpoint_engine.backend",
        only=("naive",),
        values={"naive": "auto"},
    ),
    Acts("rollout.update_weights_bucket_megabytes", "rollout.checkpoint_engine.update_weights_bucket_megabytes"),
    Acts("trainer.{save,test}_freq", "trainer.{save,test}_freq", only=(False,), values={False: -1}),
    *(
        Acts(
            f"trainer.{name}_freq",
            f"trainer.{name}_freq_unit",
            only=("after_each_epoch",),
            values={"after_each_epoch": "epoch"},
            also=_each_epoch(name),
            note=f"{name}_freq is then 1",
        )
        for name in ("save", "test")
    ),
    NoEffect("trainer.remove_previous_ckpt_in_save", "that is the default", only=(False,)),
    Acts(
        "trainer.remove_previous_ckpt_in_save",
        "trainer.max_actor_ckpt_to_keep",
        values={True: 1},
        also=lambda _: {"trainer.max_critic_ckpt_to_keep": 1},
        note="The same goes for the critic",
    ),
    Acts("critic.{model.fsdp_config,fsdp_config}.*", "critic.fsdp.*"),
    *(Acts(f"{role}.{{grad_clip,optim.grad_clip}}", f"{role}.optim.clip_grad") for role in ("actor", "critic")),
    *(
        Acts(f"{role}.optim.{{warmup_style,lr_decay_style,decay_type}}", f"{role}.optim.lr_scheduler_type")
        for role in ("actor", "critic")
    ),
    *(
        Acts(
            f"{role}.optim.{{min_lr,lr_min}}",
            f"{role}.optim.min_lr_ratio",
            convert=_share_of(f"{path}.optim.lr"),
            note="Divided by lr",
        )
        for role, path in [("actor", ACTOR), ("critic", CRITIC)]
    ),
    Acts(f"{TRAINED}.optim.{{min_lr_factor,lr_start}}", f"{TRAINED}.optim.{{min_lr_ratio,lr_warmup_init}}"),
    Acts("actor.policy_loss.tau_{pos,neg}", "actor.tau_{pos,neg}"),
    *(
        Acts(key, f"{key}_per_gpu", convert=_per_device(role), note="Divided by the data-parallel size")
        for key, role in [
            ("actor.ppo_micro_batch_size", ACTOR),
            ("critic.ppo_micro_batch_size", CRITIC),
            ("rollout.log_prob_micro_batch_size", ACTOR),
            ("ref.log_prob_micro_batch_size", REFERENCE),
        ]
    ),
    Acts(
        f"{ROLES}.megatron.{{tensor,pipeline,expert}}_model_parallel_size",
        f"{ROLES}.{{tensor,pipeline,expert}}_model_parallel_size",
    ),
    Acts(f"{ROLES}.veomni.expert_parallel_size", f"{ROLES}.expert_model_parallel_size"),
    Acts(f"{TURBO}.expert_parallel_size", f"{ROLES}.expert_model_parallel_size"),
    Acts(f"{TURBO}.tensor_parallel_size", f"{ROLES}.tensor_model_parallel_size"),
    Acts(
        f"{ROLES}.torchtitan.{{tensor,pipeline,expert}}_parallel_size",
        f"{ROLES}.{{tensor,pipeline,expert}}_model_parallel_size",
    ),
    Acts(f"{ROLES}.engine.{{tp,pp,ep}}", f"{ROLES}.{{tensor,pipeline,expert}}_model_parallel_size"),
    Acts(f"{ROLES}.veomni.fsdp_size", f"{FSDP}.fsdp_size"),
    *(Acts(spelling, f"{ROLES}.ulysses_sequence_parallel_size") for spelling in _CONTEXT_SIZES),
    *(
        Acts(
            f"{TRAINED_FSDP}.{section}.reduce_dtype",
            f"{TRAINED_FSDP}.reduce_dtype",
            only=("bf16", "fp32", "bfloat16", "float32"),
            values={"bfloat16": "bf16", "float32": "fp32"},
        )
        for section in ("mixed_precision", "turbo_config.distributed.fsdp_plan")
    ),
    Acts(f"{FSDP}.reshard_after_forward", f"{FSDP}.keep_gathered", only=(False,), values={False: True}),
    *(
        Acts(
            keys,
            f"{MODELS}.enable_gradient_checkpointing",
            only=(on,),
            values={on: True},
            clash="wins",
            note="It holds even where that key is false, as it does in this backend",
        )
        for keys, on in [
            (f"{TRAINED_FSDP}.turbo_config.memory.recompute", True),
            (f"{TRAINED}.megatron.override_transformer_config.recompute_granularity", "full"),
        ]
    ),
    *(
        Acts(keys, f"{FSDP}.use_torch_compile", only=(False,), clash="wins", note="One false among them is enough")
        for keys in _COMPILE_SWITCHES
    ),
    NoEffect(" ".join(_COMPILE_SWITCHES), "that is the default", only=(True,)),
    NoEffect("actor.{megatron,veomni}.router_replay.mode", "that is the default", only=("disabled",)),
    Acts("actor.{megatron,veomni}.router_replay.mode", "actor.router_replay.mode"),
    Acts(
        f"{TRAINED}.megatron.override_transformer_config.moe_{{aux,z}}_loss_coeff",
        f"{TRAINED}.moe_{{aux,z}}_loss_coeff",
    ),
    Acts(
        f"{TRAINED}.megatron.override_transformer_config.moe_router_load_balancing_type",
        f"{TRAINED}.moe_aux_loss_coeff",
        only=("none",),
        values={"none": 0.0},
    ),
    Acts(f"{MODELS}.override_config.moe_config.freeze_moe_router", f"{MODELS}.freeze_moe_router"),
    *(
        Acts(f"{ROLES}.{backend}.{{param,optimizer}}_offload", f"{FSDP}.{{param,optimizer}}_offload")
        for backend in spelled_out(BACKENDS)
    ),
    *(
        Acts(keys, f"{TRAINED_FSDP}.optimizer_streaming", only=(True,), note="Weights and gradients stay on the device")
        for keys in _HOST_OPTIMIZERS
    ),
    Acts(
        COMPUTE_DTYPES,
        "trainer.precision",
        only=("float32", "fp32"),
        values={"float32": "fp32"},
    ),
    Acts(f"{MODELS}.override_config.model_config.*", f"{MODELS}.override_config.*"),
    NoEffect(f"{MODELS}.lora.rank", "that is the default", only=(0,)),
    *(
        NoEffect(
            f"{model}.lora.{{alpha,lora_A_init_method,target_modules}}",
            "that is the default of Megatron's LoRA, which is off",
            only=(32, "xavier", list(_MEGATRON_LAYERS)),
            without=f"{model}.lora.rank",
        )
        for model in (MODEL, f"{CRITIC}.model")
    ),
    *(
        Acts(
            f"{model}.lora.rank",
            f"{model}.lora_rank",
            also=_megatron_lora(path),
            note="alpha then defaults to 32, and the draw to xavier",
        )
        for model, path in [("model", MODEL), ("critic.model", f"{CRITIC}.model")]
    ),
    Acts(f"{MODELS}.lora.{{alpha,lora_A_init_method,adapter_path}}", f"{MODELS}.lora_{{alpha,init,adapter_path}}"),
    Acts(
        f"{MODELS}.lora.{{target,exclude}}_modules",
        f"{MODELS}.{{target,exclude}}_modules",
        convert=_layer_names,
        note="linear_qkv and the like become Hugging Face's names",
    ),
    NoEffect("trainer.logger", "metrics.jsonl in the run's folder always has every metric", only=_OTHER_LOGGERS),
    NoEffect(
        "ray_kwargs.ray_init.runtime_env.py_executable",
        "that command only works in verl's repository, so workers use the driver's interpreter",
        like=r"uv .*--(all-packages|extra (vllm|sglang|fsdp|megatron))\b.*",
    ),
]
