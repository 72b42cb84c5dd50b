"""The user's own losses, and what they and estimators get by naming it as a parameter."""
