# Every key and its default. Generated from configs/schema by `python -m configs.generate`.
_target_: configs.schema.Config

data:
  _target_: configs.schema.DataConfig
  # Parquet, JSON(L), CSV or TSV files, folders, globs or Hub data sets; each a name or {path: NAME, ...}
  train_files: []
  # Each training file's share of the prompts; empty: by size
  train_weights: []
  # Likewise, for validation
  val_files: []
  # Without val_files, validate on this share (below 1) or count of the training rows
  val_holdout: 0.0
  # Picks those rows. No other seed moves them
  val_holdout_seed: 0
  # Make data/<this> first, if the files are in it and it is missing [arithmetic, sentences, sentiment, calculator,
  # calculator_dialogues, tables, shapes, gsm8k, math, geometry3k]
  prepare: null
  # Prompts per step; an epoch's incomplete last batch is left out
  train_batch_size: 1024
  # Validation prompts in flight at once; null: all
  val_batch_size: null
  # Row cap: a random subset if shuffle is on, else the first rows
  train_max_samples: -1
  # Likewise, for validation; -1: no cap
  val_max_samples: -1
  # Tokens, counted after the chat template
  max_prompt_length: 512
  # Tokens, the stop token included
  max_response_length: 512
  # Drop and count the rows over max_prompt_length
  filter_overlong_prompts: false
  # A longer prompt keeps its tail (left), head (right) or ends (middle) [error, left, right, middle]
  truncation: "error"
  # The column that holds the messages
  prompt_key: "prompt"
  # Builds the user message from columns, as in {problem} {choices}
  prompt_template: null
  # The text of a system message at the start of each prompt
  system_prompt: null
  # Text added to each prompt's last user message, such as how to give the answer
  prompt_suffix: ""
  # The column of right answers; null: none
  ground_truth_key: "reward_model.ground_truth"
  # Builds the right answer from columns, as in {answer:letter}
  ground_truth_template: null
  # The column that picks the scorer and names validation metrics
  reward_fn_key: "data_source"
  # The data source of rows that have none; null: their file's name
  default_data_source: null
  # The column of a row's images, one for each <image> in its prompt
  image_key: "images"
  # A larger image is refused
  max_image_pixels: 64000000
  # Download the images that rows name by an http or https URL
  fetch_image_urls: false
  # Settings of the model's image processor, such as max_pixels
  mm_processor_kwargs: {}
  # Supervised: the column that holds a whole dialogue
  messages_key: "messages"
  # Supervised: the column that holds the response to the row's prompt
  response_key: "response"
  # Supervised: the column of the schemas of a dialogue's tools
  tools_key: "tools"
  # Supervised: the column that gives the template that switch
  enable_thinking_key: "enable_thinking"
  # Supervised: leave out rows whose column score is lower. A dump needs it
  min_score: null
  # Supervised: tokens of a whole dialogue; null: the prompt's and the response's limits together
  max_length: null
  # Reshuffle the training rows every epoch
  shuffle: true
  # Seed of the shuffle and of the row caps
  seed: ${trainer.seed}
  # Passed to the chat template
  apply_chat_template_kwargs: {}

  custom_cls:
    _target_: configs.schema.DatasetClassConfig
    # A Python file, file://... or pkg://dotted.module with a torch Dataset class
    path: null
    # The class, built with data_files, tokenizer, processor, config, max_samples
    name: null
    # Further keys of its config. Unknown keys under data are moved here
    options: {}

actor_rollout_ref:
  _target_: configs.schema.ActorRolloutRefConfig
  # Seconds that a device waits for the others, on gloo too
  nccl_timeout: 600

  model:
    _target_: configs.schema.PolicyModelConfig
    # Hugging Face model id or folder
    path: ""
    # Run code that comes with the model or its tokenizer
    trust_remote_code: false
    # Values that replace those of the model's config.json
    override_config: {}
    # Recompute layers in the backward pass, to save memory
    enable_gradient_checkpointing: true
    # How many, on each stage; null: as few as memory allows
    recomputed_layers: null
    # Keep what layers save for the backward pass in host memory
    enable_activation_offload: false
    # Pack sequences in a prefix tree; false runs them in padded batches
    use_remove_padding: true
    # false packs every row whole, to measure what sharing saves
    share_prefixes: true
    # If positive, only a LoRA adapter of this rank trains
    lora_rank: 0
    # The adapter's output is scaled by this over the rank
    lora_alpha: 16.0
    # Names of linear layers, or a regular expression
    target_modules: "all-linear"
    # Likewise, for those to leave out
    exclude_modules: null
    # How the adapter's first matrix is drawn [kaiming, xavier]
    lora_init: "kaiming"
    # A peft adapter to go on training, with its own rank and layers
    lora_adapter_path: null
    # Keep the weights of the experts' routers as they are
    freeze_moe_router: false
    # Run its vision tower; null: if a row has an image, or it always has one
    use_images: null
    # Keep the weights of that tower and of its projector as they are
    freeze_vision_tower: false
    # Hugging Face id or folder of the tokenizer
    tokenizer_path: ${actor_rollout_ref.model.path}
    # A supervised recipe to run first, if path is its folder and has no export
    prepare: null
    # Jinja text that replaces the tokenizer's template
    custom_chat_template: null

    mtp:
      _target_: configs.schema.MtpConfig
      # verl's master switch: false overrules enable_rollout
      enable: null
      # Generate with drafts, which the model verifies several tokens at a time
      enable_rollout: false
      # Drafts come from the checkpoint's own layers, or earlier text [mtp, ngram]
      method: "mtp"
      # Tokens in a draft, except on SGLang
      num_speculative_tokens: 1
      # SGLang: NGRAM is method=ngram, and the other two leave it to method [EAGLE, NEXTN, NGRAM]
      speculative_algorithm: "EAGLE"
      # SGLang: passes of the draft layers for one draft
      speculative_num_steps: 3
      # SGLang: branches that each of those passes keeps
      speculative_eagle_topk: 1
      # SGLang: tokens verified at once, which are the last sampled one and a draft
      speculative_num_draft_tokens: 4

  actor:
    _target_: configs.schema.ActorConfig
    # Devices that share each layer
    tensor_model_parallel_size: 1
    # Stages. The data-parallel size is the pool's over TP x PP x CP
    pipeline_model_parallel_size: 1
    # CP: devices that divide a micro-batch's tokens. Its token budget multiplies by this
    ulysses_sequence_parallel_size: 1
    # Devices of a stage that divide each layer's experts
    expert_model_parallel_size: 1
    # Prompts per optimizer step; the last may have fewer
    ppo_mini_batch_size: 256
    # Passes over each step's batch
    ppo_epochs: 1
    # Shuffle the prompts before each pass cuts its mini-batches
    shuffle: false
    # Seed of that shuffle
    data_loader_seed: ${trainer.seed}
    # Cut micro-batches by the token budget
    use_dynamic_bsz: true
    # The token budget; a shared token counts once
    ppo_max_token_len_per_gpu: 16384
    # Limit on the sequences in a micro-batch
    ppo_micro_batch_size_per_gpu: null
    # How token losses add up over a mini-batch [token-mean, token-sum, seq-mean-token-sum, seq-mean-token-mean, seq-
    # mean-token-sum-norm]
    loss_agg_mode: "token-mean"
    # Divisor of seq-mean-token-sum-norm
    loss_scale_factor: ${actor_rollout_ref.rollout.response_length}
    # Weight of each router's balance loss, as in Megatron
    moe_aux_loss_coeff: 0.0
    # Weight of each router's z-loss
    moe_z_loss_coeff: 0.0

    optim:
      _target_: configs.schema.OptimizerConfig
      # AdamW's learning rate
      lr: 1e-06
      # AdamW's decay rates
      betas: [0.9, 0.999]
      # Applied to every parameter
      weight_decay: 0.01
      # Limit on the global gradient norm
      clip_grad: 1.0
      # The rate after the warm-up [constant, cosine, linear]
      lr_scheduler_type: "constant"
      # Training steps of linear warm-up; if not positive, the ratio decides
      lr_warmup_steps: -1
      # Warm-up as a share of all steps
      lr_warmup_steps_ratio: 0.0
      # The rate that the warm-up starts from
      lr_warmup_init: 0.0
      # The step at which the decay ends; null: the last
      lr_decay_steps: null
      # The decay's floor, as a share of lr
      min_lr_ratio: 0.0
      # Periods of the cosine over the run
      num_cycles: 0.5

    checkpoint:
      _target_: configs.schema.CheckpointConfig
      # extra is the schedule's position; add hf_model for Hugging Face weights [model, optimizer, extra, hf_model]
      save_contents: ["model", "optimizer", "extra"]
      # What a resume restores [model, optimizer, extra, hf_model]
      load_contents: ${actor_rollout_ref.actor.checkpoint.save_contents}
    # Both clip ranges at once
    clip_ratio: 0.2
    # The ratio is clipped below at 1 - this
    clip_ratio_low: ${actor_rollout_ref.actor.clip_ratio}
    # The ratio is clipped above at 1 + this
    clip_ratio_high: ${actor_rollout_ref.actor.clip_ratio}
    # Dual clip: bound on the ratio where the advantage is negative
    clip_ratio_c: 3.0
    # sapo: the gate's temperature where the advantage is positive
    tau_pos: 1.0
    # sapo: likewise, elsewhere
    tau_neg: 1.05
    # Weight of the entropy bonus
    entropy_coeff: 0.0
    # Add the KL to the reference to the loss
    use_kl_loss: false
    # Its weight
    kl_loss_coef: 0.001
    # Its estimator; a + takes the gradient of k2 [kl, k1, abs, mse, k2, low_var_kl, k3, kl+, k1+, abs+, mse+, k2+,
    # low_var_kl+, k3+]
    kl_loss_type: "low_var_kl"
    # Run no pass for rows that cannot add to the gradient
    skip_zero_advantage: true
    # LossTerm classes to add to the loss, as file.py:Class
    extra_terms: []
    # Values for the parameters of your own loss and extra_terms
    loss_kwargs: {}

    policy_loss:
      _target_: configs.schema.PolicyLossConfig
      # vanilla is PPO's clipped loss; or file.py:function [vanilla, gspo, cispo, sapo, geo_mean, gpg, dppo_tv, dppo_kl]
      loss_mode: "vanilla"

    router_replay:
      _target_: configs.schema.RouterReplayConfig
      # Each token goes to the experts that it went to before the step (R2), or in the engine (R3) [disabled, R2, R3]
      mode: "disabled"

    fsdp_config:
      _target_: configs.schema.ShardingConfig
      # Park the weights in host memory between phases
      param_offload: false
      # DP and CP ranks that share one copy of the weights; -1 or 0: all
      fsdp_size: -1
      # Gather the weights once for all micro-batches; null: if they fit
      keep_gathered: null
      # On GPUs, compile the layers of the models and layouts that allow it
      use_torch_compile: true
      # Park the optimizer's state in host memory between phases
      optimizer_offload: false
      # Keep that state on the host throughout, and step it part by part
      optimizer_streaming: false
      # Reduce the gradients once for all micro-batches; null: if they fit
      reduce_once: null
      # Gradients add up in this. bf16 halves their traffic [fp32, bf16]
      reduce_dtype: "fp32"

  ref:
    _target_: configs.schema.ReferenceConfig
    # Cut the log-prob pass by the token budget
    log_prob_use_dynamic_bsz: ${actor_rollout_ref.actor.use_dynamic_bsz}
    # Its token budget
    log_prob_max_token_len_per_gpu: ${actor_rollout_ref.actor.ppo_max_token_len_per_gpu}
    # Its limit on sequences
    log_prob_micro_batch_size_per_gpu: ${actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu}
    # Devices that share each layer
    tensor_model_parallel_size: ${actor_rollout_ref.actor.tensor_model_parallel_size}
    # Stages. The data-parallel size is the pool's over TP x PP x CP
    pipeline_model_parallel_size: ${actor_rollout_ref.actor.pipeline_model_parallel_size}
    # CP: devices that divide a micro-batch's tokens. Its token budget multiplies by this
    ulysses_sequence_parallel_size: ${actor_rollout_ref.actor.ulysses_sequence_parallel_size}
    # Devices of a stage that divide each layer's experts
    expert_model_parallel_size: ${actor_rollout_ref.actor.expert_model_parallel_size}
    # Devices of its own; false: it shares the trainer's
    enable_resource_pool: false
    # Devices per node of its own pool
    n_gpus_per_node: 1
    # Nodes of its own pool
    nnodes: 1

    fsdp_config:
      _target_: configs.schema.FrozenShardingConfig
      # Park the weights in host memory between phases
      param_offload: false
      # DP and CP ranks that share one copy of the weights; -1 or 0: all
      fsdp_size: -1
      # Gather the weights once for all micro-batches; null: if they fit
      keep_gathered: null
      # On GPUs, compile the layers of the models and layouts that allow it
      use_torch_compile: ${actor_rollout_ref.actor.fsdp_config.use_torch_compile}

  rollout:
    _target_: configs.schema.RolloutConfig
    # Responses per prompt
    n: 1
    # 0 is greedy
    temperature: 1.0
    # Keep the k likeliest tokens; -1 or 0: all
    top_k: -1
    # Keep the likeliest tokens that add up to this
    top_p: 1.0
    # false is greedy whatever the temperature; null: the temperature decides
    do_sample: null
    # Cut the log-prob pass by the token budget
    log_prob_use_dynamic_bsz: ${actor_rollout_ref.actor.use_dynamic_bsz}
    # Its token budget
    log_prob_max_token_len_per_gpu: ${actor_rollout_ref.actor.ppo_max_token_len_per_gpu}
    # Its limit on sequences
    log_prob_micro_batch_size_per_gpu: ${actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu}
    # Devices of its own; false: it shares the trainer's
    enable_resource_pool: false
    # Devices per node of its own pool
    n_gpus_per_node: 1
    # Nodes of its own pool
    nnodes: 1
    # The interpreter that has the engine; null: the trainer's
    server_python: null
    # Seconds that a server may go without progress
    server_timeout: 600.0
    # auto follows trainer.precision [auto, float32, bfloat16, float16]
    dtype: "auto"
    # The engine's name of a method, such as fp8
    quantization: null
    # auto: the files, but random weights for an unquantized policy until its sync
    load_format: "auto"
    # The server's share of each GPU's memory
    gpu_memory_utilization: 0.5
    # Release that memory during training
    free_cache_engine: true
    # Prefill a long prompt in several steps
    enable_chunked_prefill: true
    # Batch sizes that get a CUDA graph
    cudagraph_capture_sizes: null
    # The engine's name for the order in which it serves requests
    scheduling_policy: "fcfs"
    # false: the server keeps statistics, in its log or at /metrics
    disable_log_stats: true
    # Devices that each hold whole experts; 1: TP splits every expert
    expert_parallel_size: 1
    # Has no effect: weights always move in buckets
    layered_summon: false
    # Has no effect: weights always wake before the cache
    multi_stage_wake_up: false
    # Has no effect: Lockstep tokenizes, and sends the server ids
    skip_tokenizer_init: false
    # Not supported; a value is refused
    quantization_config_file: null
    # Enabling it is refused: the policy's drafts are set in model.mtp
    mtp: null

    engine_kwargs:
      _target_: configs.schema.EngineKwargsConfig
      # Further flags of `vllm serve`, as name: value
      vllm: {}
      # Further flags of SGLang's server, as name: value
      sglang: {}

    checkpoint_engine:
      _target_: configs.schema.WeightSyncConfig
      # auto: ipc on GPUs, gloo on CPUs [auto, ipc, nccl, gloo, folder]
      backend: "auto"
      # Weights sent at a time
      update_weights_bucket_megabytes: 2048.0

    disaggregation:
      _target_: configs.schema.DisaggregationConfig
      # Separate prefill and decode servers are not built; other values here are refused
      enabled: false
      # Likewise
      prefill_replicas: 1
      # Likewise
      decode_replicas: 1
      # Likewise
      decode_tensor_model_parallel_size: null
      # Likewise
      transfer_backend: "nixl"
      # Likewise
      bootstrap_port: null
      # Likewise
      ib_device: null
    # The engine that generates [embedded, vllm, sglang]
    name: "embedded"
    # Each request's seed follows from this, the step and the row
    seed: ${trainer.seed}
    # On the tokens of prompt and response; 1 is off
    repetition_penalty: 1.0
    # Normalise the trainer's log-probs over the tokens that top-p and top-k kept
    replay_top_p: false
    # Limit on the mean gap to the actor's log-probs after a sync
    max_log_prob_gap: 0.1
    # Reuse the cache of a shared prefix, such as a session's earlier turns
    enable_prefix_caching: true
    # No CUDA graphs
    enforce_eager: false
    # Generate up to the length limit
    ignore_eos: false
    # Limit on a prompt; the smaller of this and the data limit holds
    prompt_length: ${data.max_prompt_length}
    # Limit on a response
    response_length: ${data.max_response_length}
    # Limit on both together; null: the model's position limit
    max_model_len: null
    # Limit on the images of one dialogue; null: none
    limit_images: null
    # Responses that one replica decodes at once
    max_num_seqs: 256
    # Prompt tokens that one replica prefills at once
    max_num_batched_tokens: 8192
    # A server replica takes the product of these three sizes in devices
    tensor_model_parallel_size: 1
    # Likewise
    data_parallel_size: 1
    # Likewise
    pipeline_model_parallel_size: 1
    # Any values for your own agent loops to read
    custom: {}

    val_kwargs:
      _target_: configs.schema.SamplingConfig
      # Responses per prompt
      n: 1
      # 0 is greedy
      temperature: 0.0
      # Keep the k likeliest tokens; -1 or 0: all
      top_k: -1
      # Keep the likeliest tokens that add up to this
      top_p: 1.0
      # false is greedy whatever the temperature; null: the temperature decides
      do_sample: null

    long_tail:
      _target_: configs.schema.LongTailConfig
      # For the last groups of a batch; defer: sample them afresh later; partial: continue them later [wait, defer,
      # partial]
      mode: "wait"
      # Further prompts to launch, as a share of the batch; null: 0.25 with defer, and 1 with partial
      extra_ratio: null
      # With partial: the steps that a group may take part in
      max_off_policy_threshold: 8
      # For a group that reaches that limit; wait: the batch waits for it; drop: it is given up [wait, drop]
      max_off_policy_strategy: "wait"

    agent:
      _target_: configs.schema.AgentConfig
      # Agent processes; null: one per 8 cores, from 1 to 8
      num_workers: null
      # For rows without agent_name; null: tool_agent with an environment or enabled tools, else one turn
      default_agent_loop: null
      # A YAML list of your agents: name, and _target_ or command
      agent_loop_config_path: null
      # Over all processes; null: what the engine takes
      max_concurrent_sessions: null
      # Seconds that a session of any but the single-turn agent may take
      session_timeout: 3600.0
      # Limit on each reply of a session; null: what is left of the response limit
      max_turn_tokens: null
      # The run stops if more of a batch's sessions fail
      max_failure_ratio: 0.5
      # The run stops if more of a tool's calls in a batch fail by its own fault
      max_tool_failure_ratio: 0.5
      # Tool and turn rewards; auto: left to a scorer that reads them, else added to the score, but a custom reward
      # function that takes extra_info and does not read them stops the run; ignore: only shown to scorers; score:
      # added; token: added, on their turn's end [auto, ignore, score, token]
      turn_rewards: "auto"
      # The address on which the OpenAI-compatible gateway listens
      gateway_host: "127.0.0.1"

    multi_turn:
      _target_: configs.schema.MultiTurnConfig
      # Make tool_agent the default agent
      enable: false
      # A YAML file of tool classes
      tool_config_path: null
      # Python files or pkg:// modules with decorated tools or formats
      function_tool_path: []
      # Of the model's calls: hermes, qwen3_coder, glm, seed, gpt-oss, or your own
      format: "hermes"
      # Limit on the model's replies; null or 0: none
      max_assistant_turns: null
      # Limit on the rounds of tool calls; null or 0: none
      max_user_turns: null
      # What tool_agent tells the model after agent.max_turn_tokens has cut a reply; null: the session ends there
      cut_turn_message: "Your reply was too long, and was cut off. No call in it has run. Be brief."
      # Calls of one reply that run; the others get an error text
      max_parallel_calls: 1
      # Characters of a tool's output that the model sees; null: what the session has room for
      max_tool_response_length: null
      # Which part is cut [left, right, middle]
      tool_response_truncate_side: "middle"
      # Seconds that one call may take
      tool_timeout: 60.0

    environment:
      _target_: configs.schema.EnvironmentConfig
      # FILE.py:NAME of a class, a function that builds an object, or a dict of them
      factory: null
      # Keyword arguments of the factory
      kwargs: {}
      # Seconds for each of the factory, reset, get_reward and _close
      timeout: 300.0
      # Reset an earlier session's object, as TRL does; false: each session builds its own
      reuse: false

critic:
  _target_: configs.schema.CriticConfig
  # Devices that share each layer
  tensor_model_parallel_size: 1
  # Stages. The data-parallel size is the pool's over TP x PP x CP
  pipeline_model_parallel_size: 1
  # CP: devices that divide a micro-batch's tokens. Its token budget multiplies by this
  ulysses_sequence_parallel_size: 1
  # Devices of a stage that divide each layer's experts
  expert_model_parallel_size: 1
  # Prompts per optimizer step; the last may have fewer
  ppo_mini_batch_size: ${actor_rollout_ref.actor.ppo_mini_batch_size}
  # Passes over each step's batch
  ppo_epochs: ${actor_rollout_ref.actor.ppo_epochs}
  # Shuffle the prompts before each pass cuts its mini-batches
  shuffle: ${actor_rollout_ref.actor.shuffle}
  # Seed of that shuffle
  data_loader_seed: ${actor_rollout_ref.actor.data_loader_seed}
  # Cut micro-batches by the token budget
  use_dynamic_bsz: ${actor_rollout_ref.actor.use_dynamic_bsz}
  # The token budget; a shared token counts once
  ppo_max_token_len_per_gpu: 32768
  # Limit on the sequences in a micro-batch
  ppo_micro_batch_size_per_gpu: ${actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu}
  # How token losses add up over a mini-batch [token-mean, token-sum, seq-mean-token-sum, seq-mean-token-mean, seq-mean-
  # token-sum-norm]
  loss_agg_mode: ${actor_rollout_ref.actor.loss_agg_mode}
  # Divisor of seq-mean-token-sum-norm
  loss_scale_factor: ${actor_rollout_ref.actor.loss_scale_factor}
  # Weight of each router's balance loss, as in Megatron
  moe_aux_loss_coeff: 0.0
  # Weight of each router's z-loss
  moe_z_loss_coeff: 0.0

  optim:
    _target_: configs.schema.OptimizerConfig
    # AdamW's learning rate
    lr: 1e-05
    # AdamW's decay rates
    betas: [0.9, 0.999]
    # Applied to every parameter
    weight_decay: 0.01
    # Limit on the global gradient norm
    clip_grad: 1.0
    # The rate after the warm-up [constant, cosine, linear]
    lr_scheduler_type: "constant"
    # Training steps of linear warm-up; if not positive, the ratio decides
    lr_warmup_steps: -1
    # Warm-up as a share of all steps
    lr_warmup_steps_ratio: 0.0
    # The rate that the warm-up starts from
    lr_warmup_init: 0.0
    # The step at which the decay ends; null: the last
    lr_decay_steps: null
    # The decay's floor, as a share of lr
    min_lr_ratio: 0.0
    # Periods of the cosine over the run
    num_cycles: 0.5

  checkpoint:
    _target_: configs.schema.CheckpointConfig
    # extra is the schedule's position; add hf_model for Hugging Face weights [model, optimizer, extra, hf_model]
    save_contents: ["model", "optimizer", "extra"]
    # What a resume restores [model, optimizer, extra, hf_model]
    load_contents: ${critic.checkpoint.save_contents}
  # Devices of its own; false: it shares the trainer's
  enable_resource_pool: false
  # Devices per node of its own pool
  n_gpus_per_node: 1
  # Nodes of its own pool
  nnodes: 1
  # null: on exactly when algorithm.adv_estimator is gae
  enable: null
  # How far a value may move from the one before the update
  cliprange_value: 0.5

  model:
    _target_: configs.schema.ModelConfig
    # Hugging Face model id or folder
    path: ${actor_rollout_ref.model.path}
    # Run code that comes with the model or its tokenizer
    trust_remote_code: ${actor_rollout_ref.model.trust_remote_code}
    # Values that replace those of the model's config.json
    override_config: {}
    # Recompute layers in the backward pass, to save memory
    enable_gradient_checkpointing: true
    # How many, on each stage; null: as few as memory allows
    recomputed_layers: null
    # Keep what layers save for the backward pass in host memory
    enable_activation_offload: false
    # Pack sequences in a prefix tree; false runs them in padded batches
    use_remove_padding: true
    # false packs every row whole, to measure what sharing saves
    share_prefixes: true
    # If positive, only a LoRA adapter of this rank trains
    lora_rank: 0
    # The adapter's output is scaled by this over the rank
    lora_alpha: 16.0
    # Names of linear layers, or a regular expression
    target_modules: "all-linear"
    # Likewise, for those to leave out
    exclude_modules: null
    # How the adapter's first matrix is drawn [kaiming, xavier]
    lora_init: "kaiming"
    # A peft adapter to go on training, with its own rank and layers
    lora_adapter_path: null
    # Keep the weights of the experts' routers as they are
    freeze_moe_router: false
    # Run its vision tower; null: if a row has an image, or it always has one
    use_images: null
    # Keep the weights of that tower and of its projector as they are
    freeze_vision_tower: ${actor_rollout_ref.model.freeze_vision_tower}

  fsdp:
    _target_: configs.schema.ShardingConfig
    # Park the weights in host memory between phases
    param_offload: false
    # DP and CP ranks that share one copy of the weights; -1 or 0: all
    fsdp_size: -1
    # Gather the weights once for all micro-batches; null: if they fit
    keep_gathered: null
    # On GPUs, compile the layers of the models and layouts that allow it
    use_torch_compile: true
    # Park the optimizer's state in host memory between phases
    optimizer_offload: false
    # Keep that state on the host throughout, and step it part by part
    optimizer_streaming: false
    # Reduce the gradients once for all micro-batches; null: if they fit
    reduce_once: null
    # Gradients add up in this. bf16 halves their traffic [fp32, bf16]
    reduce_dtype: "fp32"

algorithm:
  _target_: configs.schema.AlgorithmConfig
  # gae is PPO with a critic; or file.py:function [gae, grpo, grpo_passk, rloo, reinforce_plus_plus,
  # reinforce_plus_plus_baseline, remax, opo, gpg, gdpo]
  adv_estimator: "gae"
  # The discount of gae and reinforce_plus_plus
  gamma: 1.0
  # GAE's lambda
  lam: 1.0
  # false is Dr. GRPO
  norm_adv_by_std_in_grpo: true
  # The reward extras that gdpo normalises one by one
  gdpo_reward_keys: []
  # Their weights; empty: all 1
  gdpo_reward_weights: []
  # Values for the parameters of your own estimator
  estimator_kwargs: {}
  # Subtract the KL to the reference from each token's reward
  use_kl_in_reward: false
  # Its estimator [kl, k1, abs, mse, k2, low_var_kl, k3, kl+, k1+, abs+, mse+, k2+, low_var_kl+, k3+]
  kl_penalty: "kl"

  kl_ctrl:
    _target_: configs.schema.KLControlConfig
    # adaptive steers the coefficient towards target_kl [fixed, adaptive]
    type: "fixed"
    # Weight of the KL penalty in the reward
    kl_coef: 0.001
    # The mean KL per token to steer towards
    target_kl: 0.1
    # Responses over which the coefficient moves by at most 20%
    horizon: 10000

  filter_groups:
    _target_: configs.schema.FilterGroupsConfig
    # Drop the groups whose metric is constant, and draw prompts until the batch is full
    enable: false
    # A reward extra such as acc; null or seq_reward: the reward itself
    metric: null
    # The run stops after this many rounds; if not positive, after an epoch or ten batches, whichever is more
    max_num_gen_batches: 0
    # Prompts per round; null: data.train_batch_size
    gen_batch_size: null

  curriculum:
    _target_: configs.schema.CurriculumConfig
    # Prefer the prompts whose recent groups differed in score
    enable: false
    # A prompt that was passed over for this many epochs counts as new
    revisit_epochs: 10

  rollout_correction:
    _target_: configs.schema.CorrectionConfig
    # Weigh the loss by the trainer's over the engine's probability [token, sequence]
    rollout_is: null
    # A number caps a weight; lo_hi makes one outside that range 0
    rollout_is_threshold: "2.0"
    # Divide the weights by their mean
    rollout_is_batch_normalize: false
    # Rejection rules, with commas between: token_k1, token_k2, token_k3, seq_sum_k1, seq_sum_k2, seq_sum_k3,
    # seq_mean_k1, seq_mean_k2, seq_mean_k3, seq_max_k2, seq_max_k3
    rollout_rs: null
    # One for each rule, or one for all. A k1 rule also takes lo_hi
    rollout_rs_threshold: null
    # Take the engine's log-probs as the old ones
    bypass_mode: false
    # With bypass_mode: loss_mode as it is, or -w A log p [ppo_clip, reinforce]
    loss_type: "ppo_clip"

reward:
  _target_: configs.schema.RewardConfig
  # Scoring processes; null: one per 2 cores, from 1 to 8
  num_workers: null
  # Seconds for scoring one sample, or for one call with lists
  timeout: 300.0
  # When scoring fails: raise, drop (no loss, and out of the baseline), or a number as the reward [raise, drop]
  on_error: "raise"
  # Rows on which your functions are tried before the start; 0: none
  trial_rows: 3
  # Where a model scores a row, validate with its built-in scorer too
  validation_accuracy: true
  # Named scorers, each with type, weight, data_sources, and a section function, reward_model or judge
  components: {}

  custom_reward_function:
    _target_: configs.schema.RewardFunctionConfig
    # A Python file, file://... or pkg://dotted.module
    path: null
    # The function in it, or a class or factory that makes one
    name: "compute_score"
    # Further keyword arguments for it, or those of the factory
    reward_kwargs: {}
    # How it is called; null: as its parameters' names show [verl, trl]
    signature: null

  reward_manager:
    _target_: configs.schema.RewardManagerConfig
    # dapo adds the overlong penalty; batch calls the function once, with lists; gdpo puts trainer.experiment_name in
    # extra_info [naive, dapo, batch, gdpo]
    name: "naive"

  reward_kwargs:
    _target_: configs.schema.RewardManagerKwargsConfig
    # The length at which the overlong penalty is whole
    max_resp_len: ${actor_rollout_ref.rollout.response_length}

    overlong_buffer_cfg:
      _target_: configs.schema.OverlongBufferConfig
      # Penalise responses that reach into the last `len` tokens of max_resp_len
      enable: false
      # Tokens over which the penalty grows
      len: 512
      # The penalty at max_resp_len
      penalty_factor: 1.0
      # Add the extras overlong_reward and overlong
      log: false

  reward_model:
    _target_: configs.schema.RewardModelConfig
    # Devices of its own; false: it shares the trainer's
    enable_resource_pool: false
    # Devices per node of its own pool
    n_gpus_per_node: 1
    # Nodes of its own pool
    nnodes: 1
    # Serve a classifier, or a generative model for a judge or a custom function
    enable: false
    # Hugging Face model id or folder, with its own tokenizer
    model_path: null
    # Run code that comes with the model or its tokenizer
    trust_remote_code: false
    # The classifier's label to score by, as a name or an index; null: its only one
    label: null
    # What is taken of that label [logit, probability]
    output: "logit"
    # Which tokens an over-long input loses; error: none; auto: left for a classifier, middle for a judge [error, auto,
    # left, middle]
    truncation: "error"

    rollout:
      _target_: configs.schema.RolloutConfig
      # Responses per prompt
      n: 1
      # 0 is greedy
      temperature: 0.0
      # Keep the k likeliest tokens; -1 or 0: all
      top_k: -1
      # Keep the likeliest tokens that add up to this
      top_p: 1.0
      # false is greedy whatever the temperature; null: the temperature decides
      do_sample: null
      # Cut the log-prob pass by the token budget
      log_prob_use_dynamic_bsz: true
      # Its token budget
      log_prob_max_token_len_per_gpu: 16384
      # Its limit on sequences
      log_prob_micro_batch_size_per_gpu: null
      # Devices of its own; false: it shares the trainer's
      enable_resource_pool: false
      # Devices per node of its own pool
      n_gpus_per_node: 1
      # Nodes of its own pool
      nnodes: 1
      # The interpreter that has the engine; null: the trainer's
      server_python: null
      # Seconds that a server may go without progress
      server_timeout: 600.0
      # auto follows trainer.precision [auto, float32, bfloat16, float16]
      dtype: "auto"
      # The engine's name of a method, such as fp8
      quantization: null
      # auto: the files, but random weights for an unquantized policy until its sync
      load_format: "auto"
      # The server's share of each GPU's memory
      gpu_memory_utilization: 0.5
      # Release that memory during training
      free_cache_engine: true
      # Prefill a long prompt in several steps
      enable_chunked_prefill: true
      # Batch sizes that get a CUDA graph
      cudagraph_capture_sizes: null
      # The engine's name for the order in which it serves requests
      scheduling_policy: "fcfs"
      # false: the server keeps statistics, in its log or at /metrics
      disable_log_stats: true
      # Devices that each hold whole experts; 1: TP splits every expert
      expert_parallel_size: 1
      # Has no effect: weights always move in buckets
      layered_summon: false
      # Has no effect: weights always wake before the cache
      multi_stage_wake_up: false
      # Has no effect: Lockstep tokenizes, and sends the server ids
      skip_tokenizer_init: false
      # Not supported; a value is refused
      quantization_config_file: null
      # Enabling it is refused: the policy's drafts are set in model.mtp
      mtp: null

      engine_kwargs:
        _target_: configs.schema.EngineKwargsConfig
        # Further flags of `vllm serve`, as name: value
        vllm: {}
        # Further flags of SGLang's server, as name: value
        sglang: {}

      checkpoint_engine:
        _target_: configs.schema.WeightSyncConfig
        # auto: ipc on GPUs, gloo on CPUs [auto, ipc, nccl, gloo, folder]
        backend: "auto"
        # Weights sent at a time
        update_weights_bucket_megabytes: 2048.0

      disaggregation:
        _target_: configs.schema.DisaggregationConfig
        # Separate prefill and decode servers are not built; other values here are refused
        enabled: false
        # Likewise
        prefill_replicas: 1
        # Likewise
        decode_replicas: 1
        # Likewise
        decode_tensor_model_parallel_size: null
        # Likewise
        transfer_backend: "nixl"
        # Likewise
        bootstrap_port: null
        # Likewise
        ib_device: null
      # The engine that generates [embedded, vllm, sglang]
      name: "embedded"
      # Each request's seed follows from this, the step and the row
      seed: 42
      # On the tokens of prompt and response; 1 is off
      repetition_penalty: 1.0
      # Normalise the trainer's log-probs over the tokens that top-p and top-k kept
      replay_top_p: false
      # Limit on the mean gap to the actor's log-probs after a sync
      max_log_prob_gap: 0.1
      # Reuse the cache of a shared prefix, such as a session's earlier turns
      enable_prefix_caching: true
      # No CUDA graphs
      enforce_eager: false
      # Generate up to the length limit
      ignore_eos: false
      # Limit on a prompt; the smaller of this and the data limit holds
      prompt_length: 2048
      # Limit on a response
      response_length: 2048
      # Limit on both together; null: the model's position limit
      max_model_len: null
      # Limit on the images of one dialogue; null: none
      limit_images: null
      # Responses that one replica decodes at once
      max_num_seqs: 256
      # Prompt tokens that one replica prefills at once
      max_num_batched_tokens: 8192
      # A server replica takes the product of these three sizes in devices
      tensor_model_parallel_size: 1
      # Likewise
      data_parallel_size: 1
      # Likewise
      pipeline_model_parallel_size: 1
      # Any values for your own agent loops to read
      custom: {}

      val_kwargs:
        _target_: configs.schema.SamplingConfig
        # Responses per prompt
        n: 1
        # 0 is greedy
        temperature: 0.0
        # Keep the k likeliest tokens; -1 or 0: all
        top_k: -1
        # Keep the likeliest tokens that add up to this
        top_p: 1.0
        # false is greedy whatever the temperature; null: the temperature decides
        do_sample: null

      long_tail:
        _target_: configs.schema.LongTailConfig
        # For the last groups of a batch; defer: sample them afresh later; partial: continue them later [wait, defer,
        # partial]
        mode: "wait"
        # Further prompts to launch, as a share of the batch; null: 0.25 with defer, and 1 with partial
        extra_ratio: null
        # With partial: the steps that a group may take part in
        max_off_policy_threshold: 8
        # For a group that reaches that limit; wait: the batch waits for it; drop: it is given up [wait, drop]
        max_off_policy_strategy: "wait"

      agent:
        _target_: configs.schema.AgentConfig
        # Agent processes; null: one per 8 cores, from 1 to 8
        num_workers: null
        # For rows without agent_name; null: tool_agent with an environment or enabled tools, else one turn
        default_agent_loop: null
        # A YAML list of your agents: name, and _target_ or command
        agent_loop_config_path: null
        # Over all processes; null: what the engine takes
        max_concurrent_sessions: null
        # Seconds that a session of any but the single-turn agent may take
        session_timeout: 3600.0
        # Limit on each reply of a session; null: what is left of the response limit
        max_turn_tokens: null
        # The run stops if more of a batch's sessions fail
        max_failure_ratio: 0.5
        # The run stops if more of a tool's calls in a batch fail by its own fault
        max_tool_failure_ratio: 0.5
        # Tool and turn rewards; auto: left to a scorer that reads them, else added to the score, but a custom reward
        # function that takes extra_info and does not read them stops the run; ignore: only shown to scorers; score:
        # added; token: added, on their turn's end [auto, ignore, score, token]
        turn_rewards: "auto"
        # The address on which the OpenAI-compatible gateway listens
        gateway_host: "127.0.0.1"

      multi_turn:
        _target_: configs.schema.MultiTurnConfig
        # Make tool_agent the default agent
        enable: false
        # A YAML file of tool classes
        tool_config_path: null
        # Python files or pkg:// modules with decorated tools or formats
        function_tool_path: []
        # Of the model's calls: hermes, qwen3_coder, glm, seed, gpt-oss, or your own
        format: "hermes"
        # Limit on the model's replies; null or 0: none
        max_assistant_turns: null
        # Limit on the rounds of tool calls; null or 0: none
        max_user_turns: null
        # What tool_agent tells the model after agent.max_turn_tokens has cut a reply; null: the session ends there
        cut_turn_message: "Your reply was too long, and was cut off. No call in it has run. Be brief."
        # Calls of one reply that run; the others get an error text
        max_parallel_calls: 1
        # Characters of a tool's output that the model sees; null: what the session has room for
        max_tool_response_length: null
        # Which part is cut [left, right, middle]
        tool_response_truncate_side: "middle"
        # Seconds that one call may take
        tool_timeout: 60.0

      environment:
        _target_: configs.schema.EnvironmentConfig
        # FILE.py:NAME of a class, a function that builds an object, or a dict of them
        factory: null
        # Keyword arguments of the factory
        kwargs: {}
        # Seconds for each of the factory, reset, get_reward and _close
        timeout: 300.0
        # Reset an earlier session's object, as TRL does; false: each session builds its own
        reuse: false

  judge:
    _target_: configs.schema.JudgeConfig
    # Its prompt, with {response} and any of {prompt}, {images}, {ground_truth}, {data_source}, {extra_info.NAME}
    template: null
    # A text file that holds the template
    template_path: null
    # A regular expression. Its group is the verdict; all matches must agree
    pattern: "(?i)\\bscore\\**:[ *]*(-?\\d*\\.?\\d+)"
    # Verdicts and their scores, in any case; if empty, a verdict is a number
    choices: {}
    # A number outside these two is a failure
    score_range: null
    # Read a reply that reached response_length; false: it is a failure
    accept_cut_off: false
    # Base URL of an OpenAI-compatible API, such as https://host/v1; null: reward_model
    url: null
    # The model's name at that URL
    model: null
    # The environment variable that holds the URL's key
    api_key_env: null
    # Requests to that URL at once
    max_concurrent: 32
    # Fields to add to each request to that URL; null removes a field
    extra_body: {}

  sandbox_fusion:
    _target_: configs.schema.SandboxFusionConfig
    # A Sandbox Fusion service, normally ending in /run_code; null: local bubblewrap
    url: null
    # Programs at once per process; locally also at most one per core
    max_concurrent: 64
    # Memory of one program
    memory_limit_mb: 1024
    # Seconds that one program may run
    run_timeout: 10.0
    # Further attempts when the service fails or is busy
    max_retries: 2
    # Processes and threads of one program, in the local sandbox
    max_processes: 32
    # Output of one program
    max_output_kb: 4096

distillation:
  _target_: configs.schema.DistillationConfig
  # Train the actor towards a teacher, on the actor's own samples
  enabled: false
  # Nodes of the teachers' own pool; 0: they share the trainer's devices
  nnodes: 0
  # Devices per node of that pool
  n_gpus_per_node: 8
  # The column that picks one of several teachers
  teacher_key: "data_source"
  # Count all end tokens of student and teachers as one; null: if theirs differ
  merge_end_tokens: null
  # Teachers by name; verl calls a lone one teacher_model
  teacher_models: {}

  distillation_loss:
    _target_: configs.schema.DistillationLossConfig
    # An estimator of the KL to the teacher from the sampled token, or the forward KL over the teacher's top k [kl, k1,
    # abs, mse, k2, low_var_kl, k3, kl+, k1+, abs+, mse+, k2+, low_var_kl+, k3+] [forward_kl_topk]
    loss_mode: "k3"
    # That k
    topk: 32
    # Add the policy loss; false: distil alone, which needs no reward
    use_task_rewards: true
    # The weight of distillation beside the policy loss
    distillation_loss_coef: 1.0
    # Bound on the size of a token's loss
    loss_max_clamp: null
    # forward_kl_topk: floor under both models' log-probs
    log_prob_min_clamp: null
    # Take minus a token's loss as its advantage; false: backpropagate it
    use_policy_gradient: false
    # The policy loss that takes those advantages [vanilla, cispo, gpg, dppo_tv, dppo_kl]
    policy_loss_mode: "vanilla"
    # Both of its clip ranges at once
    clip_ratio: 0.2
    # Its ratio is clipped below at 1 - this
    clip_ratio_low: ${distillation.distillation_loss.clip_ratio}
    # Its ratio is clipped above at 1 + this
    clip_ratio_high: ${distillation.distillation_loss.clip_ratio}

trainer:
  _target_: configs.schema.TrainerConfig
  # Names the run's folder and the wandb project
  project_name: "lockstep"
  # Names the run's folder and the wandb run
  experiment_name: "run"
  # The run's folder: checkpoints and metrics.jsonl
  default_local_dir: checkpoints/${trainer.project_name}/${trainer.experiment_name}
  # Check everything and print the plan, without Ray or weights
  dry_run: false
  # Fine-tune on dialogues, with no engine or reward; trainer.main_sft sets it
  supervised: false
  # The default of every other seed
  seed: 42
  # auto: cuda if there is a GPU [auto, cuda, cpu]
  device: "auto"
  # Of compute; auto: bf16 if the hardware has it. Master weights are fp32 [auto, fp32, bf16]
  precision: "auto"
  # Nodes in the pool
  nnodes: 1
  # Devices per node; null: all GPUs, or one CPU process
  n_gpus_per_node: null
  # For the memory estimate; null: as found, or 80 for a GPU
  device_memory_gb: null
  # Seconds to wait for devices that are in use
  placement_timeout: 60.0
  # Seconds to wait for a node in place of one that was lost
  node_timeout: 1800.0
  # Times that lost workers are rebuilt from the last checkpoint
  max_restarts: 3
  # After each such time of a wait, the log says what it is for
  stall_seconds: 300.0
  # Same bits for multi-turn agents too: the embedded engine decodes them singly
  deterministic: false
  # Passes over the training rows
  total_epochs: 30
  # Training ends at this limit or the epochs'
  total_training_steps: null
  # The actor updates from this step on; steps count from 1
  critic_warmup: 0
  # Validate before the first step
  val_before_train: true
  # Validate, and stop
  val_only: false
  # If positive, validate at its multiples and at the last step
  test_freq: -1
  # Save at its multiples and at the last step; null: at the last; -1: never
  save_freq: null
  # What test_freq counts [step, epoch]
  test_freq_unit: "step"
  # What save_freq counts [step, epoch]
  save_freq_unit: "step"
  # Also save this long after the last save; auto: 30, keeping only the newest; null: never [auto]
  save_interval_minutes: "auto"
  # Seconds that writing a checkpoint may take, or the run ends
  save_timeout: 3600.0
  # Stop when every update was skipped in this many steps in a row
  max_skipped_steps: 3
  # auto: the folder's latest checkpoint [auto, disable, resume_path]
  resume_mode: "auto"
  # A global_step_N folder, for resume_mode=resume_path
  resume_from_path: null
  # null: all
  max_actor_ckpt_to_keep: null
  # null: all
  max_critic_ckpt_to_keep: null

  keep_best:
    _target_: configs.schema.KeepBestConfig
    # A validation metric, such as val-core/openai/gsm8k/acc/mean@1; null: off
    metric: null
    # Its best steps are saved, and no keep limit removes them
    count: 1
    # Which values are the best [max, min]
    mode: "max"
  # One name or a list [console, wandb, tensorboard]
  logger: ["console"]
  # Validation samples shown in wandb and TensorBoard
  log_val_generations: 10
  # Folder for each step's samples, as <step>.jsonl
  rollout_data_dir: null
  # Folder for each validation's samples, as <step>.jsonl
  validation_data_dir: null
  # Add token ids, mask and rollout log-probs to both dumps
  dump_token_ids: false
  # The ledger calls a higher acc or score solved; null: their mid-range
  solved_above: null
  # Steps of which each device writes a torch.profiler trace
  profile_steps: []

ray_kwargs:
  _target_: configs.schema.RayConfig
  # Passed to ray.init
  ray_init: {"num_cpus": null}
