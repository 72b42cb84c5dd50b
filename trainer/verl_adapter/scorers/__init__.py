"""verl's scoring rules, with its signatures and results. The built-in verifiers are in `reward.verifiers`."""
