"""The dotted names of the config's sections that messages and plans point to."""

MODEL = "actor_rollout_ref.model"
ACTOR = "actor_rollout_ref.actor"
REFERENCE = "actor_rollout_ref.ref"
ROLLOUT = "actor_rollout_ref.rollout"
AGENT = f"{ROLLOUT}.agent"
MULTI_TURN = f"{ROLLOUT}.multi_turn"
CRITIC = "critic"
