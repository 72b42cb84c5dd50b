from workers.tokens.prefix_tree import depth_first


def tree_size(sequences):
    """Counted the way the planner counts, without building the tree."""
    return sum(len(sequences[index]) - shared for index, shared in depth_first(sequences))
