"""The dotted names of the config's sections that name a role in messages, plans and pools."""

MODEL = "actor_rollout_ref.model"
ACTOR = "actor_rollout_ref.actor"
REFERENCE = "actor_rollout_ref.ref"
ROLLOUT = "actor_rollout_ref.rollout"
CRITIC = "critic"

TOKEN_BUDGET_KEYS = {
    ACTOR: f"{ACTOR}.ppo_max_token_len_per_gpu",
    REFERENCE: f"{REFERENCE}.log_prob_max_token_len_per_gpu",
    CRITIC: f"{CRITIC}.ppo_max_token_len_per_gpu",
}
