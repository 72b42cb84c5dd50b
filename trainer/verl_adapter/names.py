"""Every name that can be imported from `verl`, and the advice for those that cannot."""


def _from(module: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), f"trainer.verl_adapter.{module}")


_LOOP = (
    _from("agents.base", "AgentLoopBase DictConfigWrap register")
    | _from("agents.output", "AgentLoopMetrics AgentLoopOutput")
    | _from("agents.server", "AsyncLLMServerManager")
)
_LOOP_PACKAGE = (
    _from("agents.base", "AgentLoopBase")
    | _from("agents.output", "AgentLoopOutput")
    | _from("agents.tool_loop", "ToolAgentLoop")
)
_TOOL_LOOP = _from("agents.tool_loop", "AgentState ToolAgentLoop") | _from("tools.base", "AgentData")
_SINGLE_TURN = _from("agents.single_turn", "SingleTurnAgentLoop")
_TOOL_SCHEMA = _from("tools.schemas", "OpenAIFunctionToolSchema ToolResponse")
_OTHER_SCHEMAS = _from(
    "tools.schemas",
    "OpenAIFunctionCallSchema OpenAIFunctionParametersSchema OpenAIFunctionParsedSchema OpenAIFunctionPropertySchema "
    "OpenAIFunctionSchema OpenAIFunctionToolCall",
)
_REGISTRY = _from("tools.registry", "initialize_tools_from_config load_all_tools")
_MATH = _from("scorers.math_reward", "compute_score is_equiv last_boxed_only_string remove_boxed strip_string")

# For each module of verl, its names and our modules that have them.
MODULES: dict[str, dict[str, str]] = {
    "verl.experimental.agent_loop": _LOOP_PACKAGE | _SINGLE_TURN,
    "verl.experimental.agent_loop.agent_loop": _LOOP,
    "verl.experimental.agent_loop.single_turn_agent_loop": _SINGLE_TURN,
    "verl.experimental.agent_loop.tool_agent_loop": _TOOL_LOOP,
    "verl.experimental.agent_loop.tool_parser": _from(
        "tools.parsers", "FunctionCall GptOssToolParser HermesToolParser ToolParser"
    ),
    "verl.tools.base_tool": _from("tools.base", "BaseTool") | _TOOL_SCHEMA,
    "verl.tools.function_tool": _from("tools.functions", "function_tool"),
    "verl.tools.gsm8k_tool": _from("tools.gsm8k", "Gsm8kTool"),
    "verl.tools.schemas": _TOOL_SCHEMA | _OTHER_SCHEMAS,
    "verl.tools.tool_registry": _REGISTRY,
    "verl.tools.utils.tool_registry": _REGISTRY,
    "verl.utils.dataset": _from("dataset", "RLHFDataset"),
    "verl.utils.dataset.rl_dataset": _from("dataset", "RLHFDataset collate_fn"),
    "verl.utils.profiler": _from("tracing", "simple_timer"),
    "verl.utils.reward_score": _from("scorers.default", "_default_compute_score default_compute_score"),
    "verl.utils.reward_score.gsm8k": _from("scorers.gsm8k", "compute_score extract_solution"),
    "verl.utils.reward_score.math": _MATH,
    "verl.utils.reward_score.math_dapo": _from(
        "scorers.math_dapo", "compute_score last_boxed_only_string normalize_final_answer remove_boxed"
    ),
    "verl.utils.reward_score.math_reward": _MATH,
    "verl.utils.reward_score.math_verify": _from("scorers.math_verify", "compute_score"),
    "verl.utils.rollout_trace": _from("tracing", "rollout_trace_op"),
    "verl.workers.rollout.replica": _from("agents.server", "TokenOutput"),
}

_ALGORITHMS = (
    "Use algorithm.adv_estimator=my_file.py:function or "
    "actor_rollout_ref.actor.policy_loss.loss_mode=my_file.py:function; see docs/how-to/own-loss.md."
)
_REWARDS = "Use reward.custom_reward_function or reward.components; see docs/reference/rewards.md."
_BATCHES = (
    "Users' code is given no batch object. For rewards, use reward.custom_reward_function or reward.components "
    "(docs/reference/rewards.md); for advantages and losses, see docs/how-to/own-loss.md."
)

# The longest of these that a name starts with applies.
ADVICE = {
    "verl": "docs/reference/verl-files.md lists the names that it has, and what takes the place of the others.",
    "verl.DataProto": _BATCHES,
    "verl.experimental.agent_loop": "docs/reference/verl-files.md says which of its modules has each name.",
    "verl.experimental.reward": _REWARDS,
    "verl.experimental.reward_loop": _REWARDS,
    "verl.interactions": "Write the exchange with the user as an agent; see docs/how-to/agent.md.",
    "verl.protocol": _BATCHES,
    "verl.tools": "Subclass BaseTool, or use @function_tool; see docs/reference/tools.md.",
    "verl.tools.sandbox_fusion_tools": "Use the tool pkg://rollout.tools.python; see docs/reference/tools.md.",
    "verl.trainer": "Run python -m trainer.main_ppo_sync.",
    "verl.trainer.ppo.core_algos": _ALGORITHMS,
    "verl.trainer.ppo.reward": _REWARDS,
    "verl.utils.dataset": "Subclass RLHFDataset; see docs/reference/verl-files.md.",
    "verl.utils.reward_score": (
        "Use default_compute_score, or a module of reward.verifiers; see docs/reference/verifiers.md."
    ),
    "verl.workers.reward_manager": _REWARDS,
}
