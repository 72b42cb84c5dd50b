"""The driver's side of the roles: their start, and the handles that run their passes."""
