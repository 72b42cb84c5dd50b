"""verl's keys that the schema lacks, and the answer that each gets."""
