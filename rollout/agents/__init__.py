"""Agents turn a row into a session. This module has all that an agent file needs."""

from rollout.agents.conversation import Conversation, Reply
from rollout.agents.episode import AgentResult, Episode
from rollout.agents.generation import OutOfRoom
from rollout.trajectory import Trajectory

__all__ = ["AgentResult", "Conversation", "Episode", "OutOfRoom", "Reply", "Trajectory"]
