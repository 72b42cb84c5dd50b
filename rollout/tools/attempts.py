"""Recognises a reply that tries to call a tool in a way that the run's format cannot read."""

import re

from rollout.prompts import Schemas

# The markup of model families' calls, and what small models make up in its place.
_MARKUP = re.compile(
    r"""
    <[^<>\s]{0,12}(?:tool|function)[_\N{LOWER ONE EIGHTH BLOCK}]?call[^<>\s]{0,12}>
    | <function= | <function\ name= | invoke\ name=
    | <arg_key> | \[TOOL_CALLS\] | <\|python_tag\|> | \bto=functions\. | invoke_tool
    | ```[ ]?tool_(?:code|call|use) | <tool_(?:code|use)>
    """,
    re.VERBOSE,
)
_JSON_NAME = re.compile(
    r"""["'](?:name|tool|function|action|(?:tool|function)_name)["']\s*:\s*["']([^"'\s]{1,200})["']"""
)
_JSON_ARGUMENTS = re.compile(r"""["'](?:arguments|args|parameters|params|(?:tool_|action_)?input)["']\s*:""")
# A list of Python calls that opens a line or follows a sentence. A comprehension or an assignment is ordinary code.
_CALL_LIST = re.compile(r"""(?:^|[.:!] )\[\s*+([\w.-]++)\(\s*+(?:\w++\s*+=|["')])""", re.MULTILINE)
_LONE_CALL = re.compile(r"([\w.-]++)\(\s*+\w++\s*+=.*\)", re.DOTALL)
_NAMED_TAG = re.compile(r"""<([\w.-]++)>\s*+\{\s*+["']""")


def tries_to_call(text: str, tools: Schemas) -> bool:
    """It must name one of the tools, so that an answer may speak of calls in general."""
    names = {tool["function"]["name"] for tool in tools}
    if _JSON_ARGUMENTS.search(text) and names.intersection(_JSON_NAME.findall(text)):
        return True
    lone_call = _LONE_CALL.fullmatch(text.strip())
    if lone_call and lone_call[1] in names:
        return True
    if names.intersection(_CALL_LIST.findall(text) + _NAMED_TAG.findall(text)):
        return True
    if not _MARKUP.search(text):
        return False
    return any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text) for name in names)
