"""Routing, its replay and its losses, written plainly, a sequence at a time. It shares no code with Lockstep."""

import torch
import transformers

SIGMOID_ROUTERS = {"deepseek_v3", "glm4_moe", "nemotron_h", "lfm2_moe"}


def expert_weights(config, logits, chosen):
    kind = config.model_type
    if kind == "gpt_oss":
        return logits.gather(1, chosen).softmax(-1)
    weights = (logits.sigmoid() if kind in SIGMOID_ROUTERS else logits.softmax(-1)).gather(1, chosen)
    if getattr(config, "norm_topk_prob", True):
        weights = weights / weights.sum(-1, keepdim=True)
    return weights * getattr(config, "routed_scaling_factor", 1)


class PlainExperts:
    """A model whose routers' logits and choices are kept, by layer, for all the sequences that it has read."""

    def __init__(self, folder, kind=transformers.AutoModelForCausalLM):
        options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
        self.model = kind.from_pretrained(folder, **options).eval()
        self.logits, self.chosen, self._routes = {}, {}, None
        for name, module in self.model.named_modules():
            if "Router" in type(module).__name__:
                layer = int(name.split(".")[2])
                self.logits[layer], self.chosen[layer] = [], []
                module.register_forward_hook(lambda _, __, output, layer=layer: self._routed(layer, *output))

    def _routed(self, layer, logits, weights, chosen):
        if self._routes is not None:
            forced = torch.as_tensor(self._routes[: len(chosen), layer]).long()
            chosen = torch.where(forced >= 0, forced, chosen)
            weights = expert_weights(self.model.config, logits, chosen)
        self.logits[layer].append(logits)
        self.chosen[layer].append(chosen)
        return logits, weights, chosen

    def outputs(self, prompt, response, routes=None):
        """Of the tokens that predict the response's. `routes` is [tokens, layers, chosen]."""
        self._routes = routes
        return self.model(torch.tensor([[*prompt, *response[:-1]]]), use_cache=False).logits[0, len(prompt) - 1 :]

    def log_probs(self, prompt, response, routes=None):
        return self.outputs(prompt, response, routes).log_softmax(-1)[range(len(response)), response]

    def loads(self):
        experts = next(iter(self.logits.values()))[0].shape[1]
        return {layer: torch.cat(own).flatten().bincount(minlength=experts) for layer, own in self.chosen.items()}

    def balance_losses(self):
        losses = []
        for layer, loads in self.loads().items():
            logits = torch.cat(self.logits[layer])
            scores = logits.sigmoid() if self.model.config.model_type in SIGMOID_ROUTERS else logits.exp()
            mean_probabilities = (scores / scores.sum(-1, keepdim=True)).mean(0)
            losses.append(len(loads) * (loads / loads.sum() * mean_probabilities).sum())
        return torch.stack(losses)

    def z_losses(self):
        return torch.stack([torch.cat(own).exp().sum(-1).log().square().mean() for own in self.logits.values()])

    def gradients(self):
        return {name: parameter.grad for name, parameter in self.model.named_parameters()}

    def assert_chose(self, sequence, routes):
        """In that sequence, as far as `routes` reaches back from its end. The order of a token's experts is free."""
        for layer in range(routes.shape[1]):
            theirs = torch.as_tensor(routes[:, layer]).long().sort().values
            if layer in self.chosen:
                assert torch.equal(theirs, self.chosen[layer][sequence][-len(routes) :].sort().values), layer
            else:
                assert (theirs == -1).all()
