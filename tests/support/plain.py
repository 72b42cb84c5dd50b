"""PPO and GRPO written plainly, on padded tensors. It shares no code with Lockstep."""

import math
import statistics
from dataclasses import dataclass

import torch


@dataclass
class Padded:
    ids: torch.Tensor
    attention: torch.Tensor
    mask: torch.Tensor  # Position t is 1 if token t + 1 carries loss.

    @classmethod
    def of(cls, prompts, responses, masks=None):
        width = max(len(prompt) + len(response) for prompt, response in zip(prompts, responses, strict=True))
        ids, attention, mask = (torch.zeros(len(prompts), width, dtype=torch.long) for _ in range(3))
        for row, (prompt, response) in enumerate(zip(prompts, responses, strict=True)):
            end = len(prompt) + len(response)
            ids[row, :end], attention[row, :end] = torch.tensor([*prompt, *response]), 1
            mask[row, len(prompt) : end] = torch.tensor(list(masks[row])) if masks else 1
        return cls(ids, attention, mask[:, 1:].float())

    def rows(self, rows):
        return Padded(self.ids[rows], self.attention[rows], self.mask[rows])


def log_probs_and_entropy(model, batch, temperature=1.0, kept=None):
    """`kept` has, for each position that carries loss, the ids to normalise over."""
    logits = model(input_ids=batch.ids, attention_mask=batch.attention, use_cache=False).logits[:, :-1]
    bias = torch.zeros_like(logits)
    for (row, position), ids in zip(batch.mask.nonzero().tolist(), kept, strict=True) if kept else ():
        bias[row, position] = -1e4
        bias[row, position, ids] = 0
    every = (logits / temperature + bias).log_softmax(-1)
    return every.gather(2, batch.ids[:, 1:, None])[..., 0], -(every.exp() * every).sum(-1)


def values_of(critic, batch):
    return critic(input_ids=batch.ids, attention_mask=batch.attention, use_cache=False).logits[:, :-1, 0]


def aggregate(losses, mask, mode="token-mean", scale=None):
    sums, counts = (losses * mask).sum(1), mask.sum(1)
    sums, counts = sums[counts > 0], counts[counts > 0]
    if mode == "token-mean":
        return sums.sum() / counts.sum()
    if mode == "token-sum":
        return sums.sum()
    if mode == "seq-mean-token-sum":
        return sums.mean()
    if mode == "seq-mean-token-mean":
        return (sums / counts).mean()
    assert mode == "seq-mean-token-sum-norm"
    return sums.mean() / scale


def last_token_rewards(scores, mask):
    rewards = torch.zeros_like(mask)
    for row, score in enumerate(scores):
        if mask[row].any():
            rewards[row, mask[row].nonzero()[-1]] = score
    return rewards


def gae(rewards, values, mask, gamma, lam):
    advantages = torch.zeros_like(rewards)
    for row in range(len(rewards)):
        next_value = next_advantage = 0.0
        for t in reversed(range(rewards.shape[1])):
            if mask[row, t]:
                delta = rewards[row, t] + gamma * next_value - values[row, t]
                advantages[row, t] = next_advantage = delta + gamma * lam * next_advantage
                next_value = values[row, t]
    kept = advantages[mask > 0]
    return (advantages - kept.mean()) / (kept.var() + 1e-8).sqrt(), advantages + values


def grpo(rewards, groups, divide_by_std=True):
    advantages = []
    for reward, group in zip(rewards, groups, strict=True):
        peers = [other for other, own in zip(rewards, groups, strict=True) if own == group]
        peers = peers if len(peers) > 1 else list(rewards)
        mean, std = statistics.mean(peers), statistics.stdev(peers) if len(peers) > 1 else 0.0
        advantages.append((reward - mean) / (std + 1e-6) if divide_by_std else reward - mean)
    return advantages


def policy_losses(log_probs, old_log_probs, advantages, low=0.2, high=0.2, dual=3.0):
    ratio = (log_probs - old_log_probs).clamp(-20, 20).exp()
    losses = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high))
    return torch.where(advantages < 0, torch.minimum(losses, -advantages * dual), losses)


def value_losses(values, old_values, returns, clip=0.5):
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns) ** 2, (clipped - returns) ** 2) / 2


def k3(log_probs, ref_log_probs):
    gap = (log_probs - ref_log_probs).clamp(-20, 20)
    return (torch.exp(-gap) + gap - 1).clamp(-10, 10)


def assert_tensors_agree(ours, theirs, tolerance=1e-4):
    """Tensor by tensor, by relative norm. One that is zero but for rounding is judged against the largest."""
    assert ours.keys() == theirs.keys()
    largest = max(float(tensor.norm()) for tensor in theirs.values())
    assert largest > 0
    for name, expected in theirs.items():
        gap = float((ours[name] - expected).norm())
        assert gap <= tolerance * max(float(expected.norm()), 1e-2 * largest), f"{name} is off by {gap}"


def sequence_losses(name, log_probs, old_log_probs, advantages, low, high, dual, tau_pos=1.0, tau_neg=1.05):
    """One sequence's token losses under any loss mode, a token at a time."""
    gaps = log_probs - old_log_probs
    if name == "geo_mean":
        clipped = [
            min(d, d.new_tensor(high)) if a > 0 else max(d, d.new_tensor(-low)) if a < 0 else 0 * d
            for d, a in zip(gaps, advantages, strict=True)
        ]
        return (-advantages.mean() * torch.stack(clipped).mean().exp()).expand(len(gaps))
    losses = []
    for new, old, advantage in zip(log_probs, old_log_probs, advantages, strict=True):
        ratio, p, q = (new - old).exp(), new.exp().item(), old.exp().item()
        if name == "vanilla":
            loss = policy_losses(new, old, advantage, low, high, dual)
        elif name == "gspo":
            ratio = (gaps.mean().detach() + new - new.detach()).clamp(max=10).exp()
            loss = max(-advantage * ratio, -advantage * ratio.clamp(1 - low, 1 + high))
        elif name == "cispo":
            loss = -min(max(ratio.item(), 1 - low), 1 + high) * advantage * new
        elif name == "sapo":
            tau = tau_pos if advantage > 0 else tau_neg
            loss = -advantage * (4 / tau) / (1 + torch.exp(-tau * (ratio - 1)))
        elif name == "gpg":
            loss = -advantage * new
        else:
            moved = abs(p - q) if name == "dppo_tv" else q * math.log(q / p) + (1 - q) * math.log((1 - q) / (1 - p))
            too_far = (p > q and moved > high) if advantage > 0 else (p < q and moved > low)
            loss = -advantage * min(ratio.item(), dual) * new * (not too_far)
        losses.append(loss)
    return torch.stack(losses)


def importance(gaps, level, cap=None, limits=None, normalise=False):
    """`gaps` has a list for each sequence: the trainer's log-probs minus the engine's."""
    weights = [[math.exp(gap if level == "token" else sum(own)) for gap in own] for own in gaps]
    weights = [[min(w, cap) if cap else w * (limits[0] <= w <= limits[1]) for w in own] for own in weights]
    units = [w for own in weights for w in (own if level == "token" else own[:1])]
    return [[w / (statistics.mean(units) or 1) if normalise else w for w in own] for own in weights]


def passes(rule, low, high, gaps):
    """For one sequence, which tokens a rejection rule keeps."""
    values = [{"k1": -u, "k2": u * u / 2, "k3": math.exp(u) - 1 - u}[rule[-2:]] for u in gaps]
    if rule.startswith("seq"):
        values = [{"sum": sum, "mean": statistics.mean, "max": max}[rule[4:-3]](values)] * len(values)
    return [math.log(low) <= value <= math.log(high) if rule.endswith("k1") else value <= high for value in values]
