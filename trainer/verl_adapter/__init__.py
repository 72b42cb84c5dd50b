"""What users' files import from `verl`, built on Lockstep's own parts. `names` maps one to the other."""
