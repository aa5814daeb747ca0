"""SGD with momentum, alone or inside clipped LARS, at a rate that is a function of the step."""

import math
from typing import cast

import torch
from torch import Tensor, nn

from ucl_dist.config.schema import Optimizer


def learning_rate(spec: Optimizer, done: int, total: int) -> float:
    warmup = math.ceil(spec.warmup * total)
    if done < warmup:
        return spec.lr * (done + 1) / warmup
    if spec.schedule == "cosine":
        return spec.lr * (1 + math.cos(math.pi * (done - warmup) / (total - warmup))) / 2
    return spec.lr


class Optimiser:
    """Updates whichever of a model's parameters have a gradient. Momentum is kept by parameter name."""

    def __init__(self, spec: Optimizer, model: nn.Module) -> None:
        self._spec = spec
        self._model = model
        self.follow()

    def follow(self) -> None:
        """Take up the parameters that the model has now."""
        spec = self._spec
        earlier = self.sgd.state if hasattr(self, "sgd") else {}
        decay = spec.weight_decay if spec.name == "sgd" else 0
        parameters = list(self._model.parameters())
        self.sgd: torch.optim.SGD = torch.optim.SGD(parameters, spec.lr, spec.momentum, 0, decay, fused=True)
        self.sgd.state.update({parameter: earlier[parameter] for parameter in parameters if parameter in earlier})

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Update, and clear the gradients."""
        group = self.sgd.param_groups[0]
        group["lr"] = lr
        weights = [weight for weight in group["params"] if weight.grad is not None]
        for weight in weights:
            # The fused kernel walks a weight and its gradient in memory order, and wants a momentum for all or none.
            if weight.grad.stride() != weight.stride():
                weight.grad = torch.empty_like(weight).copy_(weight.grad)
            if self._spec.momentum and not self.sgd.state[weight]:
                self.sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        if self._spec.name == "lars":
            self._clip([weight for weight in weights if weight.ndim > 1], lr)
        self.sgd.step()
        self.sgd.zero_grad()

    def _clip(self, weights: list[Tensor], lr: float) -> None:
        """g <- min(eta |w| / ((|g| + wd |w| + 1e-8) lr), 1) (g + wd w), where neither norm is zero."""
        if not weights:
            return
        gradients = [cast(Tensor, weight.grad) for weight in weights]
        decay = self._spec.weight_decay
        w = torch.stack(torch._foreach_norm(weights))
        g = torch.stack(torch._foreach_norm(gradients))
        trust = (self._spec.eta * w / ((g + decay * w + 1e-8) * lr)).clamp(max=1)
        # Weights of zero keep their gradient, and a gradient of zero stays zero.
        trust = torch.where(w > 0, trust, 1) * (g > 0)
        torch._foreach_add_(gradients, weights, alpha=decay)
        torch._foreach_mul_(gradients, trust.unbind())

    def state_dict(self) -> dict[str, Tensor]:
        state = self.sgd.state
        return {name: state[p]["momentum_buffer"] for name, p in self._model.named_parameters() if state.get(p)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, momentum in state.items():
            parameter = self._model.get_parameter(name)
            self.sgd.state[parameter] = {"momentum_buffer": torch.empty_like(parameter).copy_(momentum)}
