"""One function on tensors of one shape, captured with its backward pass, and checked against the function itself."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ucl_dist.engine.graphs.recording import Recording, side_stream
from ucl_dist.engine.graphs.snapshot import Snapshot
from ucl_dist.runtime.errors import UserError

Function = Callable[..., Tensor]
Gradients = Sequence[Tensor | None]
ALIGNMENT = 32  # of each gradient in their common buffer, so that kernels can read them as vectors
# A tensor that is nearly zero holds little but rounding, so it is measured against this share of the largest.
LEAST_SHARE = 1e-3


@dataclass(frozen=True)
class Effects:
    """All that one call does."""

    output: Tensor
    gradients: list[Tensor]
    changes: list[Tensor]  # of the state

    def differ_from(self, other: "Effects", tolerance: float) -> bool:
        pairs = [([self.output], [other.output]), (self.gradients, other.gradients), (self.changes, other.changes)]
        for own, others in pairs:
            if [tensor.shape for tensor in own] != [tensor.shape for tensor in others]:
                return True
            if own:
                errors = torch.stack([(a.double() - b).norm() for a, b in zip(own, others, strict=True)])
                sizes = torch.stack([tensor.double().norm() for tensor in others])
                if (errors <= tolerance * (sizes + LEAST_SHARE * sizes.max())).logical_not().count_nonzero():
                    return True
        return False


class Captured:
    """A call copies its inputs in and its results out, so nothing that it returns changes with a later one.

    `state` is what the function may change in place. With a `snapshot`, it is that network's pass, and has gradients.
    """

    def __init__(
        self, function: Function, inputs: Sequence[Tensor], state: Sequence[Tensor], snapshot: Snapshot | None
    ) -> None:
        self._function = function
        self._state = list(state)
        self._snapshot = snapshot
        learns = torch.is_grad_enabled()
        self._weights = snapshot.weights if snapshot and learns else []
        self._inputs = [one.detach().clone().requires_grad_(learns and one.requires_grad) for one in inputs]
        self._has_backward = bool(self._weights) or any(one.requires_grad for one in self._inputs)
        pool = torch.cuda.graph_pool_handle()
        self._forward = Recording(pool)
        self._backward = Recording(pool)
        self.awaited: object = None  # stands for the call whose activations the graphs hold

    # Becoming a graph

    def rehearse(self, inputs: Sequence[Tensor]) -> bool:
        """Let the libraries choose their kernels on the capture's stream. Returns whether the function can be captured.

        One that draws random numbers cannot, since a replay would repeat the host's.
        """
        with torch.random.fork_rng([torch.cuda.current_device()]), side_stream():
            before = _random_state()
            self.effects(self._function, inputs)
            return torch.equal(before, _random_state())

    def capture(self) -> None:
        with side_stream(), self._leaves() as leaves:
            with self._forward.capturing():
                output = self._function(*self._inputs)
            self._output = output.detach()
            if self._has_backward:
                self._upstream = torch.empty_like(output)
                with self._backward.capturing():
                    self._keep(_gradients(output, [*self._inputs, *leaves], self._upstream))

    def _keep(self, gradients: Gradients) -> None:
        """The weights' gradients go into one buffer, which a single kernel can then copy out."""
        self._to_inputs = gradients[: len(self._inputs)]
        to_weights = gradients[len(self._inputs) :]
        starts = np.cumsum([0, *(-(-weight.numel() // ALIGNMENT) * ALIGNMENT for weight in self._weights)]).tolist()
        self._to_weights = (self._weights or self._inputs)[0].new_empty(starts[-1])
        self._places = [
            None if gradient is None else (tuple(weight.shape), weight.stride(), start)
            for weight, gradient, start in zip(self._weights, to_weights, starts, strict=False)
        ]
        for place, gradient in zip(self._places, to_weights, strict=True):
            if place and gradient is not None:
                self._to_weights.as_strided(*place).copy_(gradient)

    def _leaves(self) -> AbstractContextManager[Sequence[Tensor]]:
        """A backward pass to the weights themselves would touch the default stream, which a capture forbids."""
        if not (self._snapshot and self._weights):
            return nullcontext([])
        return self._snapshot.standing_in(lambda weight: nn.Parameter(weight.detach()))

    # Proving it

    def effects(self, function: Function, inputs: Sequence[Tensor]) -> Effects:
        """Return the results of an eager call, which leaves the state and the inputs as they were."""
        self._load(inputs)
        with self._undoing() as changes, self._leaves() as leaves:
            output = function(*self._inputs)
            # A layer may reach a weight past its stand-in, as through a list. The graph would lack that gradient.
            tensors = [*self._inputs, *leaves, *self._weights]
            gradients = _gradients(output, tensors, _pattern(output)) if self._has_backward else []
        return Effects(output.detach().clone(), [one for one in gradients if one is not None], changes)

    def replayed_effects(self, inputs: Sequence[Tensor]) -> Effects:
        """Do the same by a replay. It goes on past an error, since other ranks wait for its collectives."""
        errors = list[Exception]()
        self._load(inputs)
        with self._undoing() as changes:
            output = self._output.clone().zero_()
            if self._has_backward:
                self._upstream.copy_(_pattern(output))
            for part in (*self._forward.parts, lambda: output.copy_(self._output), *self._backward.parts):
                try:
                    part()
                except RuntimeError as error:
                    errors.append(error)
        if errors:
            raise errors[0]
        gradients = self._copied_gradients() if self._has_backward else []
        return Effects(output, [one for one in gradients if one is not None], changes)

    @contextmanager
    def _undoing(self) -> Iterator[list[Tensor]]:
        """Put the state back after the block. The list then holds how it had changed."""
        state = [tensor.data for tensor in self._state]  # autograd must not take this for a change
        before = [tensor.clone() for tensor in state]
        changes = list[Tensor]()
        try:
            yield changes
            pairs = zip(state, before, strict=True)
            changes += [now - then if now.is_floating_point() else now.clone() for now, then in pairs]
        finally:
            for tensor, contents in zip(state, before, strict=True):
                tensor.copy_(contents)

    # Using it

    def __call__(self, *inputs: Tensor) -> Tensor:
        if self._has_backward:
            return _Replayed.apply(self, *inputs, *self._weights)
        return self.forward(inputs)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        self._load(inputs)
        self._forward.replay()
        return self._output.clone()

    def backward(self, upstream: Tensor) -> Gradients:
        self._upstream.copy_(upstream)
        self._backward.replay()
        return self._copied_gradients()

    def recomputed_backward(self, inputs: Sequence[Tensor], upstream: Tensor) -> Gradients:
        """Run eagerly, for a method that takes a second backward pass through a network, or differentiates one."""
        if not (self._snapshot and self._snapshot.holds()):
            raise UserError("A method changed a network before a backward pass through it. Set train.graphs=false.")
        differentiable = torch.is_grad_enabled()
        # Through views, so that these gradients stop here. The backward pass that is under way takes them further.
        with self._undoing(), torch.enable_grad(), self._snapshot.standing_in(_view) as weights:
            inputs = [_view(one) for one in inputs]
            return _gradients(self._function(*inputs), [*inputs, *weights], upstream, differentiable)

    @torch.no_grad()
    def _load(self, inputs: Sequence[Tensor]) -> None:
        torch._foreach_copy_(self._inputs, list(inputs))

    def _copied_gradients(self) -> Gradients:
        view = self._to_weights.clone().as_strided
        to_inputs = [None if gradient is None else gradient.clone() for gradient in self._to_inputs]
        return to_inputs + [place and view(*place) for place in self._places]


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, captured: Captured, *tensors: Tensor) -> Tensor:
        inputs = tensors[: len(captured._inputs)]
        ctx.save_for_backward(*inputs)
        ctx.captured = captured
        ctx.call = captured.awaited = object()
        return captured.forward(inputs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        captured: Captured = ctx.captured
        if captured.awaited is not ctx.call or torch.is_grad_enabled():
            return None, *captured.recomputed_backward(ctx.saved_tensors, upstream)
        captured.awaited = None  # the backward graph reuses the activations' memory
        return None, *captured.backward(upstream)


def _gradients(output: Tensor, tensors: Sequence[Tensor], upstream: Tensor, differentiable: bool = False) -> Gradients:
    """Give None for a tensor that has no gradient. As in a step's own backward pass, autocast is off."""
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    with torch.autocast("cuda", enabled=False):
        found = iter(torch.autograd.grad(output, wanted, upstream, create_graph=differentiable, allow_unused=True))
    return [next(found) if tensor.requires_grad else None for tensor in tensors]


def _view(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor)


def _pattern(like: Tensor) -> Tensor:
    """Return an upstream gradient that differs from place to place, and takes no random number."""
    values = torch.arange(like.numel(), device=like.device).double().square().sin() / len(like)
    return torch.empty_like(like).copy_(values.view(like.shape))


def _random_state() -> Tensor:
    return torch.cat([torch.get_rng_state(), torch.cuda.get_rng_state()])
