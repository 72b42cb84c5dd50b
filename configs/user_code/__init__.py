"""A run's rewards, tools, agents, formats, estimators and losses, loaded from files or given as objects."""

from configs.user_code import given
from configs.user_code.code import UserCode, code_in_use
from configs.user_code.tracebacks import user_traceback

__all__ = ["UserCode", "code_in_use", "given", "user_traceback"]
