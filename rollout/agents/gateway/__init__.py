"""Three APIs on the policy, for agents that were written for somebody's client.

`apis/` translates each request into an `Asked`, and each `Answer` back. All that lies between knows only those two.
"""

from rollout.agents.gateway.server import Gateway

__all__ = ["Gateway"]
