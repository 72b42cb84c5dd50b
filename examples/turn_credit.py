import numpy as np


def turn_credit(sessions, config, turns, discount=0.9):
    """A turn gets its own reward and the later turns' discounted, less its group's mean for that turn."""
    owners = sessions.per_action(np.arange(len(sessions.totals)))
    returns = np.zeros((turns.max() + 1, len(sessions.totals)))
    np.add.at(returns, (turns, owners), sessions.rewards)
    for turn in reversed(range(turns.max())):
        returns[turn] += discount * returns[turn + 1]
    advantages = np.array([sessions.less_group_mean(of_turn) for of_turn in returns])
    return advantages[turns, owners]
