"""The rows for keys that are refused, and for their harmless neighbours that a wildcard would catch."""

from configs.sections import MODEL
from configs.verl.answers import Answer, NoEffect, NotBuilt
from configs.verl.patterns import COMPUTE_DTYPES, ENGINES, FSDP, MODELS, ROLES, TRAINED

NOT_BUILT: list[Answer] = [
    NotBuilt("data.{video,audio}_key", "inputs are text and images only", off=("videos", "audios")),
    NotBuilt(
        "data.{sampler.class_path,sampler.class_name,datagen.*}",
        "rows are drawn by data.shuffle and data.train_weights",
    ),
    NotBuilt(
        "trainer.v1.sampler.custom_sampler.{path,name}",
        "algorithm.filter_groups, algorithm.curriculum and rollout.long_tail choose the groups of a batch",
    ),
    NotBuilt(
        "trainer.v1.sampler.sync_refill_failed_groups",
        "failed sessions are counted, and not replaced. See rollout.agent.max_failure_ratio",
        off=(False,),
    ),
    NotBuilt("data.tokenizer", f"use {MODEL}.tokenizer_path"),
    NotBuilt("trainer.device", "there is no support for NPUs. Set it to cuda or cpu", only=("npu",)),
    NotBuilt("trainer.v1.trainer_mode", "generation and training take turns. Use colocate_async", off=("sync",)),
    NotBuilt(
        "async_training.* /rollout.{total_rollout_steps,nnodes,n_gpus_per_node}",
        "generation and training take turns. For less waiting, set rollout.long_tail.mode",
        off=(False,),
    ),
    NotBuilt(
        "rollout.skip_rollout skip.{rollout,rollout_tq,async_rollout}.enable",
        "each step trains on its own fresh rollouts. To train on a dump, use trainer.main_sft",
        off=(False,),
    ),
    NotBuilt("trainer.default_hdfs_dir", "checkpoints go to a mounted folder, trainer.default_local_dir"),
    NotBuilt(
        "algorithm.adv_estimator",
        "no pass gives the sum of squared probabilities. Use opo, which weighs whole responses",
        only=("optimal_token_baseline", "tir_optimal_token_baseline"),
    ),
    NotBuilt(
        "actor.policy_loss.loss_mode", "write it as your own loss, file.py:function", only=("clip_cov", "kl_cov", "dro")
    ),
    NotBuilt("actor.policy_loss.loss_mode", "set algorithm.rollout_correction.bypass_mode", only=("bypass_mode",)),
    NotBuilt("algorithm.use_pf_ppo", "rows are never resampled. See algorithm.filter_groups", off=(False,)),
    NotBuilt(
        "model.mtp.enable_train",
        "draft layers are not trained. Set it to false: enable_rollout still uses them",
        off=(False,),
    ),
    NotBuilt(
        f"critic.model.mtp.enable{{,_train,_rollout}} {ENGINES}.mtp.enable{{,_train,_rollout}}",
        f"only the policy generates with drafts, which {MODEL}.mtp sets",
        off=(False,),
    ),
    NotBuilt(f"{MODELS}.hf_config_path", "use override_config"),
    NotBuilt(
        "{model,critic.model,reward_model.model}.external_lib",
        "put model code in the model's folder, and set trust_remote_code",
    ),
    NotBuilt("reward_model.model.override_config.*", "edit the reward model's config.json"),
    NotBuilt(f"{MODELS}.lora.type", "only plain LoRA is built", off=("lora",)),
    NotBuilt(f"{MODELS}.lora.dropout", "dropout would change the importance ratio", off=(0,)),
    NotBuilt(f"{MODELS}.lora.lora_B_init_method", "an adapter starts as no change", off=("zero",)),
    NotBuilt(f"{TRAINED}.optim.optimizer", "the optimizer is AdamW", off=("adamw", "adam")),
    NotBuilt(f"{TRAINED}.optim.name", "the optimizer is AdamW", off=("adamw",)),
    NotBuilt(f"{TRAINED}.optim.eps", "AdamW's epsilon is fixed. Leave the key out", off=(1e-8,)),
    NotBuilt(f"{TRAINED}.optim.lr_decay_ratio", "give the end of the decay as lr_decay_steps", off=(1, 1.0)),
    NotBuilt(
        f"{TRAINED}.optim.zero_indexed_step",
        "the schedule counts from 0. For a first step that learns, set lr_warmup_init",
        off=(True,),
    ),
    NotBuilt(
        f"{{actor,critic}}.qat.enable {ENGINES}.qat.enable {FSDP}.qat.enable {ROLES}.megatron.qat.enable",
        "training is not aware of quantization. Quantize the export, or only the engine with rollout.quantization",
        off=(False,),
    ),
    NotBuilt(f"{MODELS}.target_parameters", "name the layers to adapt in target_modules"),
    NotBuilt(
        f"{TRAINED}.megatron.override_transformer_config.dsa_indexer_loss_coeff",
        "a sparse attention's indexer has no loss of its own. Set it to 0",
        off=(0,),
    ),
    NotBuilt(
        f"{ENGINES}.full_determinism",
        "a server batches requests as they come. Use the embedded engine with trainer.deterministic",
        off=(False,),
    ),
    NotBuilt(
        f"{ENGINES}.{{checkpoint_manager_class,checkpoint_engine.custom_backend_module}}",
        "choose one of the transports of checkpoint_engine.backend",
    ),
    NotBuilt(f"{TRAINED}.optim.optimizer_impl", "the optimizer is torch's AdamW", off=("torch.optim",)),
    NotBuilt(f"{TRAINED}.optim.{{weight_decay,wd}}_incr_style", "weight decay is constant", off=("constant",)),
    NoEffect(
        f"{TRAINED}.optim.override_optimizer_config.{{optimizer_cpu_offload,optimizer_offload_fraction,"
        "offload_fraction,overlap_cpu_optimizer_d2h_h2d,use_precision_aware_optimizer,"
        "main_grads_dtype,exp_avg_dtype,exp_avg_sq_dtype}",
        "the optimizer steps on the device in fp32. To keep all its state on the host, set optimizer_streaming",
    ),
    NotBuilt(
        f"{TRAINED}.optim.override_optimizer_config.decoupled_weight_decay", "the optimizer is AdamW", off=(True,)
    ),
    NotBuilt(f"{TRAINED}.optim.override_optimizer_config.*", "AdamW takes lr, betas and weight_decay"),
    NotBuilt(COMPUTE_DTYPES, "compute is bf16 or fp32", only=("float16", "fp16")),
    NotBuilt(
        f"{ROLES}.megatron.override_transformer_config.{{mtp_num_layers,fp8}}",
        "draft layers are not trained, and there is no fp8 training",
        off=(0, False),
    ),
    NotBuilt(
        f"{TRAINED}.megatron.override_transformer_config.moe_router_load_balancing_type",
        "the balance loss is over the whole mini-batch",
        off=("aux_loss", "global_aux_loss"),
    ),
    NotBuilt(
        f"{TRAINED}.megatron.override_transformer_config.moe_router_bias_update_rate",
        "a router's bias for balance stays as it is",
        off=(0,),
    ),
    NotBuilt(f"{ROLES}.megatron.use_dist_checkpointing", "models start from Hugging Face weights", off=(False,)),
    NotBuilt("{actor,ref,critic,reward_model}.load_weight", "models start from their weights", off=(True,)),
    NotBuilt(
        "{ref,critic}.{,megatron.,veomni.}router_replay.mode",
        "only the actor replays routes, with actor.router_replay.mode",
        off=("disabled",),
    ),
    NotBuilt(f"{ENGINES}.name", "the engines are embedded, vllm and sglang", only=("trtllm",)),
    NotBuilt(
        f"{ENGINES}.logprobs_mode", "log-probs are those of the sampled distribution", off=("processed_logprobs",)
    ),
    NotBuilt(f"{ENGINES}.quantization_config_file", "use quantization and engine_kwargs"),
    *(
        NotBuilt(f"{ENGINES}.disaggregation.{names}", "every server prefills and decodes", off=off)
        for names, off in [
            ("enabled", (False,)),
            ("{prefill,decode}_replicas", (1,)),
            ("transfer_backend", ("nixl",)),
            ("{decode_tensor_model_parallel_size,bootstrap_port,ib_device}", ()),
        ]
    ),
    NotBuilt("rollout.multi_turn.interaction_config_path", "write the interaction as an agent"),
    NotBuilt("rollout.agent.{agent_loop_manager_class,custom_async_server.*}", "write it as an agent"),
    NotBuilt(
        "reward.reward_manager.{source,module.path}",
        "there are no custom reward managers: use reward.custom_reward_function or reward.components",
        off=("register",),
    ),
]

THE_REST = NotBuilt(
    f"{ROLES}.{{megatron.override_transformer_config,engine.impl_cfg}}.*",
    "the model is as its Hugging Face config says. To change that, use override_config",
    off=(False, "none"),
)
