"""Checks a run's agents and tools against its rows and its chat template, before anything starts."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from configs.errors import LockstepError
from configs.schema import MultiTurnConfig, RolloutConfig
from configs.schema.setting import changed_keys
from configs.sections import AGENT, MULTI_TURN
from configs.user_code import UserCode
from configs.user_yaml import read_user_yaml
from rollout.agents.builtin import tool_message
from rollout.agents.catalog import SINGLE_TURN, TOOL_AGENT, Catalog, CatalogSource
from rollout.agents.turns import TemplateError, ids_between_turns
from rollout.environments.instance import CLOSE
from rollout.environments.loading import COLUMN, FACTORY_KEY
from rollout.prompts import PromptRenderer, Row
from rollout.tools import ToolCall, ToolResult
from rollout.tools.template_check import check_format, has_built_in_format

logger = logging.getLogger("lockstep")


def load_catalog(config: RolloutConfig, code: UserCode, rows: Sequence[Row]) -> Catalog:
    agents_yaml = _read(config.agent.agent_loop_config_path, f"{AGENT}.agent_loop_config_path")
    tools_yaml = _read(config.multi_turn.tool_config_path, f"{MULTI_TURN}.tool_config_path")
    catalog = Catalog(CatalogSource(config, agents_yaml, tools_yaml), code)
    first_rows = {catalog.name_for(row): row for row in reversed(rows)}
    _check_environments(catalog, rows)
    _warn_of_idle_methods(catalog, first_rows)
    _check_tool_agent(catalog, rows)
    _warn_of_idle_code(catalog, code, first_rows)
    return catalog


def _check_environments(catalog: Catalog, rows: Sequence[Row]) -> None:
    if not catalog.environments or not rows:
        return
    used = set()
    for row in rows:
        environment = catalog.environment_for(row)
        if environment:
            environment.check_row(row)
            used.add(environment.name)
    unused = [name for name in catalog.environments if name and name not in used]
    if not used and unused:
        raise LockstepError(
            f"{FACTORY_KEY} has the environments {', '.join(unused)}, but no row goes to one. Name it in each row's "
            f"column {COLUMN}, and send the rows to another agent than {SINGLE_TURN}."
        )
    if not used:
        raise LockstepError(
            f"{FACTORY_KEY} is set, but every row goes to {SINGLE_TURN}, which has no environment. "
            f"Leave out the rows' agent_name and {AGENT}.default_agent_loop."
        )
    if unused:
        logger.warning(f"No row goes to the environment {', '.join(unused)}. Name it in the column {COLUMN}.")


def _warn_of_idle_methods(catalog: Catalog, first_rows: Mapping[str, Row]) -> None:
    for environment in catalog.environments.values():
        for name in environment.tools_like_a_release:
            logger.warning(
                f"The method {name} of the environment {environment.title} is a tool of the model's. "
                f"To have it called at each session's end instead, name it {CLOSE}."
            )
    has_methods = any(environment.tools for environment in catalog.environments.values())
    if has_methods and TOOL_AGENT in first_rows and catalog.source.config.multi_turn.max_assistant_turns == 1:
        logger.warning(
            f"With {MULTI_TURN}.max_assistant_turns=1 the model cannot act on its environment, because the calls of "
            "the last allowed reply do not run. Raise it."
        )


def _check_tool_agent(catalog: Catalog, rows: Sequence[Row]) -> None:
    if catalog.tools:
        return
    for row in rows:
        if catalog.name_for(row) == TOOL_AGENT and not catalog.is_custom(row) and not catalog.environment_for(row):
            raise LockstepError(
                f"{row.origin} goes to tool_agent, but there are no tools. "
                f"Set {MULTI_TURN}.function_tool_path or tool_config_path."
            )


def _read(location: str | None, key: str) -> tuple[Any, Path] | None:
    return read_user_yaml(location, key) if location else None


def _warn_of_idle_code(catalog: Catalog, code: UserCode, first_rows: Mapping[str, Row]) -> None:
    """`first_rows` has a row for each agent that gets any."""
    source = catalog.source
    idle = [f"{MULTI_TURN}.{name}" for name in changed_keys(source.config.multi_turn, MultiTurnConfig())]
    if first_rows.keys() == {SINGLE_TURN} and idle:
        logger.warning(
            f"No effect, because every row goes to {SINGLE_TURN}: {', '.join(idle)}. "
            f"Give the rows an agent_name, or set {MULTI_TURN}.enable=true."
        )
    fix = f"Give the rows an agent_name, or set {AGENT}.default_agent_loop."
    if source.agents_yaml and not any(map(catalog.is_custom, first_rows.values())):
        logger.warning(f"No row goes to an agent of {source.agents_yaml[1]}. {fix}")
    for name in code.objects.rollout.agents:
        if name not in first_rows:
            logger.warning(f"No row goes to the given agent {name}. {fix}")


def check_template(catalog: Catalog, renderer: PromptRenderer, rows: Sequence[Row], stop_ids: Sequence[int]) -> None:
    """Some templates refuse a tool's answer, and others drop it, or the list of tools, without a word."""
    first_rows = {catalog.name_for(row): row for row in reversed(rows) if catalog.schemas_for(row)}
    if TOOL_AGENT in first_rows:
        _check_tool_turns(catalog, renderer, first_rows[TOOL_AGENT], stop_ids)
    if catalog.has_own_format:  # Even under the name of a built-in one.
        return
    for row in first_rows.values():
        # Where no built-in format would do, an agent of the user's may read the calls itself.
        if not catalog.is_custom(row) or has_built_in_format(renderer):
            check_format(catalog.source.config.multi_turn.format, renderer, row.messages)


def _check_tool_turns(catalog: Catalog, renderer: PromptRenderer, row: Row, stop_ids: Sequence[int]) -> None:
    tools = catalog.schemas_for(row)
    fix = "Set actor_rollout_ref.model.custom_chat_template to one that has tools."
    names = [schema["function"]["name"] for schema in tools]
    try:
        ids_between_turns(renderer, None, stop_ids, [tool_message(ToolCall(names[0], {}), ToolResult("1"))], tools)
    except TemplateError as error:
        raise LockstepError(f"{error}\n{fix}") from None
    prompt = renderer.text(row.messages, tools)
    unseen = [name for name in names if name not in prompt]
    if unseen:
        logger.warning(
            f"Neither the chat template nor the prompt of {row.origin} tells the model of {', '.join(unseen)}. {fix} "
            "Or describe the tools in data.system_prompt."
        )
