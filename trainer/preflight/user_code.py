"""Holds the user's code against the settings, and notes what it is for a later resume."""

import hashlib

from configs.components import components_of, reward_locations
from configs.credentials import without_credentials
from configs.errors import Findings
from configs.schema import Config, RewardFunctionConfig
from configs.user_code import UserCode, given
from rollout.agents.catalog import CatalogSource


def check_given_functions(config: Config, code: UserCode) -> None:
    """The settings must name each function that was given, and no other."""
    findings = Findings()
    locations: list[str | None] = [
        config.algorithm.adv_estimator,
        config.actor_rollout_ref.actor.policy_loss.loss_mode,
    ]
    for component in components_of(config.reward):
        function = component.config.function
        key = component.key("function")
        locations.append(function.path)
        if function.path and function.path.startswith(given.SCHEME):
            findings.attempt(code.function, function.path, f"{key}.path")
            if function.name != RewardFunctionConfig().name:
                findings.add(f"{key}.name picks a function from a file, but the function was given. Leave it out.")
    for message in code.objects.unused(locations):
        findings.add(message)
    findings.raise_any()


def code_digests(config: Config, catalog: CatalogSource, code: UserCode) -> dict[str, str]:
    """By now the driver has imported all of the user's files but the reward's."""
    digests = code.digests(others=reward_locations(config))
    listings = {
        catalog.config.agent.agent_loop_config_path: catalog.agents_yaml,
        catalog.config.multi_turn.tool_config_path: catalog.tools_yaml,
    }
    for location, listing in listings.items():
        if location and listing:
            content, _ = listing
            masked = without_credentials(content, [], is_free_form=True)
            digests[location] = hashlib.sha256(ascii(masked).encode()).hexdigest()[:16]
    return digests
