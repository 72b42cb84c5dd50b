"""The environment of an agent's command."""

import os
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from configs.credentials import holds_credential
from rollout.agents.episode import Episode

_OPENAI_URLS = ("OPENAI_BASE_URL", "OPENAI_API_BASE")  # LangChain and LiteLLM read the second.
_ANTHROPIC_URL = "ANTHROPIC_BASE_URL"
_KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")
RESULT_FILE = "LOCKSTEP_RESULT_FILE"
RESERVED = (*_OPENAI_URLS, _ANTHROPIC_URL, *_KEYS, RESULT_FILE)
# Besides keys, these hold headers, profiles and other addresses, any of which could lead a client past the gateway.
_PROVIDERS = ("OPENAI_", "AZURE_OPENAI_", "ANTHROPIC_")
_DEFAULTS = {"OPENAI_AGENTS_DISABLE_TRACING": "1"}  # That SDK would upload every session to OpenAI.


def variables_for(episode: Episode, given: Mapping[str, str], result_file: Path) -> dict[str, str]:
    """This process's without its credentials, then those of the agent's entry, and then the session's."""
    inherited = {
        name: value
        for name, value in os.environ.copy().items()
        if not name.startswith(_PROVIDERS) and not holds_credential(name, value)
    }
    variables = {**inherited, **_DEFAULTS, **given}
    unproxied = [variables.get("no_proxy") or variables.get("NO_PROXY"), urlsplit(episode.base_url).hostname]
    if unproxied[0] != "*":
        variables |= dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(filter(None, unproxied)))
    variables |= dict.fromkeys(_OPENAI_URLS, episode.base_url) | dict.fromkeys(_KEYS, episode.api_key)
    return variables | {_ANTHROPIC_URL: episode.anthropic_base_url, RESULT_FILE: str(result_file)}
