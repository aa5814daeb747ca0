"""SGD with momentum, alone or inside clipped LARS, AdamW, or Muon, at a rate that is a function of the step."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from ucl_dist.config.schema import Optimizer
from ucl_dist.engine import muon
from ucl_dist.engine.graphs.library import Graphs

MOMENTUM = "momentum_buffer"
LEAST_SIZE = 1e-3  # so that a tensor of zeros can move


def learning_rate(spec: Optimizer, done: int, total: int) -> float:
    warmup = math.ceil(spec.warmup * total)
    if done < warmup:
        return spec.lr * (done + 1) / warmup
    if spec.schedule == "cosine":
        return spec.lr * (1 + math.cos(math.pi * (done - warmup) / (total - warmup))) / 2
    return spec.lr


class Optimiser:
    """Updates whichever of a model's parameters have a gradient. Its state is kept by parameter name."""

    def __init__(
        self, spec: Optimizer, model: nn.Module, graphs: Graphs | None = None, dtype: torch.dtype | None = None
    ) -> None:
        """`dtype` is that of Muon's matrix products. Default: that of the weights."""
        self._dtype = dtype
        self._spec = spec
        self._model = model
        self._graphs = graphs
        # A graph would repeat a Python number, so a GPU reads its rate from a tensor. The fused kernels take that in
        # fp32, so an fp64 run keeps the number, and has a graph only while its rate stays the same.
        weight = next(model.parameters())
        self._rate = weight.new_zeros(()) if weight.is_cuda and weight.dtype == torch.float32 else None
        self.follow()

    def follow(self) -> None:
        """Take up the parameters that the model has now."""
        spec = self._spec
        self._weights: list[Tensor] = list(self._model.parameters())
        earlier = self.inner.state if hasattr(self, "inner") else {}
        alike: dict[tuple[float, float], list[Tensor]] = {}
        for name, parameter in self._model.named_parameters():
            alike.setdefault((self._pace(name), self._decay(parameter)), []).append(parameter)
        groups = [{"params": params, "pace": pace, "weight_decay": decay} for (pace, decay), params in alike.items()]
        self.inner: torch.optim.Optimizer = (
            torch.optim.AdamW(groups, spec.lr, (spec.momentum, 0.999), fused=True)
            if spec.name in ("adamw", "muon")
            else torch.optim.SGD(groups, spec.lr, spec.momentum, fused=True)
        )
        self.inner.state.update({p: earlier[p] for p in self._weights if p in earlier})

    def _pace(self, name: str) -> float:
        """Return a parameter's rate, as a multiple of the backbone's."""
        spec = self._spec
        return 1.0 if spec.head_lr is None or name.startswith("backbone.") else spec.head_lr / spec.lr

    def _decay(self, parameter: Tensor) -> float:
        """LARS and Muon apply their own."""
        name = self._spec.name
        return self._spec.weight_decay if name == "sgd" or (name == "adamw" and parameter.ndim > 1) else 0.0

    def start_state(self, weights: Iterable[Tensor]) -> None:
        """The fused kernels want a state for all weights or for none."""
        for weight in weights:
            if self.inner.state[weight]:
                continue
            if self._spec.name == "muon" and weight.ndim > 1:
                self.inner.state[weight] = {MOMENTUM: torch.zeros_like(weight)}
            elif self._spec.name in ("adamw", "muon"):
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                self.inner.state[weight] = {"step": weight.new_zeros((), dtype=torch.float32), **moments}
            elif self._spec.momentum:
                self.inner.state[weight] = {MOMENTUM: torch.zeros_like(weight)}

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Update, and clear the gradients."""
        weights = [weight for weight in self._weights if weight.grad is not None]
        if not weights:
            return
        rate = lr if self._rate is None else self._rate.fill_(lr)
        gradients = [cast(Tensor, weight.grad) for weight in weights]
        update = partial(self._update, weights, rate)
        if self._graphs:
            key = lr if self._rate is None else None, *map(id, weights), *map(Tensor.data_ptr, weights)
            self._graphs.run_update(key, update, gradients, partial(self._state, weights))
        else:
            update(*gradients)
        self.clear_gradients()

    def clear_gradients(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def _state(self, weights: list[Tensor]) -> list[Tensor]:
        """Return all that an update of these weights changes."""
        return [*weights, *(entry for weight in weights for entry in self.inner.state[weight].values())]

    def _update(self, weights: list[Tensor], lr: float | Tensor, *gradients: Tensor) -> Tensor:
        """Its result is empty, since it works in place."""
        self.start_state(weights)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        self._limit_norms()
        for weight, gradient in zip(weights, gradients, strict=True):
            # The fused kernels walk a weight and its gradient in memory order.
            if gradient.stride() != weight.stride():
                weight.grad = torch.empty_like(weight).copy_(gradient)
        for group in self.inner.param_groups:
            group["lr"] = rate = lr * group["pace"]
            group["capturable"] = weights[0].is_cuda and torch.cuda.is_current_stream_capturing()
            matrices = [weight for weight in group["params"] if weight.grad is not None and weight.ndim > 1]
            if self._spec.name == "lars":
                self._clip(matrices, rate)
            if self._spec.name == "muon":
                self._take_muons_step(matrices, rate)
        with self._limiting_relative_steps():
            self.inner.step()
        return weights[0].new_empty(0)

    def _take_muons_step(self, weights: list[Tensor], lr: float | Tensor) -> None:
        """Move them with Nesterov's momentum, and use up their gradients. AdamW then moves the other weights."""
        spec = self._spec
        for weight in weights:
            gradient = cast(Tensor, weight.grad)
            momentum = self.inner.state[weight][MOMENTUM].lerp_(gradient, 1 - spec.momentum)
            muon.move(
                weight, gradient.lerp(momentum, spec.momentum), lr, spec.weight_decay, self._dtype or weight.dtype
            )
            weight.grad = None

    def _limit_norms(self) -> None:
        spec = self._spec
        weights = [w for w in self._weights if w.grad is not None] if spec.clip or spec.clip_each else []
        if weights and spec.clip_each:
            gradients = [cast(Tensor, weight.grad) for weight in weights]
            shares = spec.clip_each / (torch.stack(torch._foreach_norm(gradients)) + 1e-6)
            torch._foreach_mul_(gradients, shares.clamp(max=1).unbind())
        if weights and spec.clip:
            nn.utils.clip_grad_norm_(weights, spec.clip)

    @contextmanager
    def _limiting_relative_steps(self) -> Iterator[None]:
        """AdamW moves all weights alike, and one network's are a fifteenth the size of another's."""
        spec = self._spec
        named = self._model.named_parameters() if spec.relative_lr else []
        weights: list[Tensor] = [w for name, w in named if name.startswith("backbone.") and w.grad is not None]
        if not weights or spec.relative_lr is None:
            yield
            return
        before = torch._foreach_mul(weights, 1)
        sizes = torch._foreach_div(torch._foreach_norm(weights), [math.sqrt(weight.numel()) for weight in weights])
        shares = (torch.stack(sizes).clamp(min=LEAST_SIZE) * (spec.relative_lr / spec.lr)).clamp(max=1)
        yield
        torch._foreach_lerp_(weights, before, (1 - shares).unbind())

    def _clip(self, weights: list[Tensor], lr: float | Tensor) -> None:
        """Set g to min(eta |w| / ((|g| + wd |w| + 1e-8) lr), 1) (g + wd w), where neither norm is zero."""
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
        """SGD's momentum has its parameter's name, and AdamW's entries are `NAME:ENTRY`."""
        return {
            f"{name}:{entry}".removesuffix(f":{MOMENTUM}"): tensor
            for name, parameter in self._model.named_parameters()
            for entry, tensor in self.inner.state.get(parameter, {}).items()
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.inner.state.clear()
        parameters = dict(self._model.named_parameters())
        for key, tensor in state.items():
            name, _, entry = key.partition(":")
            parameter = parameters[name]
            self.start_state([parameter])
            self.inner.state[parameter][entry or MOMENTUM].copy_(tensor)
