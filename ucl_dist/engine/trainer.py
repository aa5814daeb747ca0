"""One optimiser step, and all the state that steps change."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ucl_dist.data.streams import Iteration
from ucl_dist.engine.compiling import CompiledBackbone
from ucl_dist.engine.embedder import evaluating
from ucl_dist.engine.encoding import Encoding
from ucl_dist.engine.hooks import Hooks
from ucl_dist.engine.learner import Learner, load_weights, place, seed_torch
from ucl_dist.engine.memory import Memory
from ucl_dist.engine.optimiser import Optimiser
from ucl_dist.engine.step import Step
from ucl_dist.runtime.errors import UserError


@dataclass(frozen=True)
class Outcome:
    """What a step reports for the log."""

    crops: int
    lr: float
    values: dict[str, Tensor]  # `loss`, its terms as `loss.NAME`, gradient statistics and `log.NAME`, on the device
    overflowed: bool  # under fp16, and so nothing was updated


class _Model(nn.Module):
    """DDP watches what happens inside one `forward`, so on several ranks the whole loss is computed in this one."""

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.learner = learner

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        return _VisitsAllParameters.apply(loss(), *self.learner.trainable())


class _VisitsAllParameters(torch.autograd.Function):
    """Makes the backward pass visit every parameter, since DDP would wait for one that a loss leaves out."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.count


class Trainer:
    """Takes one step: it calls the learner's hooks around an encoding's forward pass, and updates the weights.

    It owns what a step changes besides those: the optimiser, the memory and the loss scale. The loop walks the stream.
    """

    def __init__(self, learner: Learner, encoding: Encoding, labels: np.ndarray) -> None:
        self.learner = learner
        self.encoding = encoding
        encoding.has_dropout = learner.has_dropout
        self.ranks = encoding.ranks
        self.labels = labels
        self.memory = Memory(learner.config, learner.policy)
        place(learner, self.ranks.device, self.ranks.dtype)
        learner.settle()
        self.optimiser = Optimiser(learner.config.optimizer, learner, encoding.graphs, encoding.ranks.compute_dtype)
        self._scaler = self.ranks.accelerator.scaler
        self.compiled: CompiledBackbone | None = None
        self._network: nn.Module | None = None
        self._compile()
        self._last_gradient: Tensor | None = None
        self._prepared: list[int] = []
        self._model: nn.Module | None = None
        self.idle = list(learner.strategies)  # those that have not yet changed a step
        self.backward_crops = 0  # that have gone backward through the backbone, side gradients included
        self.rows = 0  # this rank's crops, while a step is under way

    @property
    def network(self) -> nn.Module:
        """Return what a step's crops go through. It is made once, since graphs are known by their network."""
        learner = self.learner
        if not learner.objective.has_own_pass():
            return learner.backbone
        if self._network is None or list(self._network.children()) != [learner.backbone, learner.objective]:
            self._network = learner.training_pass()
        return self._network

    def start_task(self, task: int) -> None:
        self.learner.start_task(task)
        place(self.learner, self.ranks.device, self.ranks.dtype)
        self.learner.settle()
        self.optimiser.follow()
        self.encoding.graphs.forget()
        self._compile()

    def _compile(self) -> None:
        """Compile the backbone, unless this one is already compiled, or the objective has a pass of its own."""
        backbone = self.learner.backbone
        if self.network is not backbone:
            return
        if self.encoding.compiled and (self.compiled is None or self.compiled.backbone is not backbone):
            may_fall_back = self.learner.config.train.compile == "auto" and self.ranks.size == 1
            self.compiled = CompiledBackbone(backbone, may_fall_back)

    def new_step(self, iteration: Iteration) -> Step:
        return Step(self, iteration)

    def step(self, iteration: Iteration, upcoming: np.ndarray, record: Callable[[Outcome], None]) -> None:
        """`record` hears of the step once its loss is known, even if the update fails. It hears of no empty plan."""
        step = self.new_step(iteration)
        hooks = self.learner.hooks
        done, total = iteration.progress
        if step.task is not None and done == 0:
            self.start_task(step.task)
        # For dropout in a plug-in's head.
        seed_torch(self.learner.config.seed, "step", iteration.batch, iteration.repeat)
        if step.repeat == 0:
            self.memory.arrive(step.arrivals, step.task)
        for hook in hooks:
            hook.plan(step)
        self.rows = math.ceil(step.crop_count / self.ranks.size)
        outcome = None
        try:
            if len(step.crops["main"].ids):
                self._note_who_acts(step)
                self._read_ahead(step, upcoming)
                usual = self._is_usual(iteration)
                with self.encoding.graphs.serving(usual), self._tuned_for(usual):
                    outcome = self._backward(step, usual)
                    if not outcome.overflowed:
                        self._update(step)
                self.optimiser.clear_gradients()
                self.memory.observe(step.crops["main"].ids, step.embeddings)
            self.rows = 0
            if step.last_repeat and iteration.comes_again:
                self.memory.withdraw()
            elif step.last_repeat:
                self.memory.prune(step)
        finally:  # a loss that is not finite is the cause of whatever failed after it
            if outcome:
                record(replace(outcome, values={**outcome.values, **step.logged}))
        if step.task is not None and done == total - 1:
            with torch.no_grad():
                for hook in hooks:
                    hook.end_task(self.learner, step.task)

    def _is_usual(self, iteration: Iteration) -> bool:
        """Return whether the step has the shape of most.

        The first have too little to replay, and a last one may be short.

        Only that shape repays compiling, capturing, and a search for cuDNN's fastest kernels.
        """
        config = self.learner.config
        has_a_draw = iteration.batch * config.stream.batch >= config.replay_batch
        return has_a_draw and len(iteration.ids) == config.stream.batch

    @contextmanager
    def _tuned_for(self, usual: bool) -> Iterator[None]:
        """cuDNN keeps its choices by thread. So the backward pass stays in this one, where a graph is captured too."""
        searches = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = searches and usual
        try:
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            torch.backends.cudnn.benchmark = searches

    def _note_who_acts(self, step: Step) -> None:
        self.idle = [name for name in self.idle if not cast(Hooks, self.learner.strategies[name]).acts(step)]

    @torch.no_grad()
    def _update(self, step: Step) -> None:
        for hook in self.learner.hooks:
            hook.adjust_gradients(step)
        self.optimiser.step(step.lr)
        for hook in self.learner.hooks:
            hook.after_step(step)

    def _read_ahead(self, step: Step, upcoming: np.ndarray) -> None:
        """Start to read what this rank will crop in the next steps, if they are like this one."""
        read = set(step.batch([*step.crops.values()]).ids.tolist())
        arrivals = step.arrivals.tolist()
        self.encoding.pixels.prefetch(upcoming[[i for i, id_ in enumerate(arrivals[: len(upcoming)]) if id_ in read]])
        if not read.issubset(arrivals):
            # A draw is not known until the last eviction is, so a rank that replays holds the whole memory decoded.
            # Arrivals count too where they get several steps, which is time enough to read them.
            memory = self.memory
            self.encoding.pixels.hold(memory.ids[: len(memory) - (0 if step.repeat else memory.fresh)])

    def _backward(self, step: Step, usual: bool) -> Outcome:
        terms: dict[str, Tensor] = {}
        config = self.learner.config
        call = self.compiled if self.compiled and usual and self.compiled.serves(step.crop_count) else None

        def loss() -> Tensor:
            with self.ranks.autocast(False):
                step.forward(track=True, call=call)
                for hook in self.learner.hooks:
                    for name, term in hook.loss(step).items():
                        if f"loss.{name}" in terms or term.ndim:
                            raise UserError(f"The loss term '{name}' is given twice, or is not a scalar.")
                        terms[f"loss.{name}"] = term
                return torch.stack([*terms.values()]).sum()

        total = self._distributed()(loss) if self.ranks.size > 1 else loss()
        self.memory.foresee(step)
        self.ranks.accelerator.backward(total)
        self.backward_crops += step.crop_count
        for parameter in self.learner.trainable():
            if parameter.grad is None:  # as under DDP
                parameter.grad = torch.zeros_like(parameter)
        if self._scaler:
            self._scaler.unscale_(self.optimiser.inner)
            self._scaler.update()
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(self.learner.gradients())))
        values = {"loss": total, **terms, "gradient_norm": norm}
        overflowed = self._scaler is not None and not bool(values["gradient_norm"].isfinite())
        if overflowed:
            del values["gradient_norm"]
        elif config.train.gradient_cosine:
            values.update(self._gradient_cosine())
        return Outcome(step.crop_count, step.lr, {name: value.detach() for name, value in values.items()}, overflowed)

    def _distributed(self) -> nn.Module:
        """Return the learner under DDP, wrapped again when its trainable parameters change."""
        trainable = [id(parameter) for parameter in self.learner.trainable()]
        if self._model is None or trainable != self._prepared:
            if self._model is not None:
                self._model = None
                self.ranks.accelerator.free_memory()
                gc.collect()  # the old wrapper's hooks go with it
            self._model = self.ranks.prepare(_Model(self.learner))
            self._prepared = trainable
        return self._model

    def _gradient_cosine(self) -> dict[str, Tensor]:
        gradient = torch.cat([p.grad.flatten() for p in self.learner.backbone.parameters() if p.grad is not None])
        last = self._last_gradient
        self._last_gradient = F.normalize(gradient, dim=0)
        comparable = last is not None and last.shape == gradient.shape
        return {"gradient_cosine": self._last_gradient @ last} if comparable else {}  # type: ignore[operator]

    def gradient(self, loss: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Take a gradient outside DDP, reduced as DDP would."""
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
        if self.ranks.size == 1:
            return list(gradients)
        flat = self.ranks.sum_(torch.cat([gradient.flatten() for gradient in gradients])) / self.ranks.size
        return [
            piece.view(p.shape)
            for piece, p in zip(flat.split([p.numel() for p in parameters]), parameters, strict=True)
        ]

    @staticmethod
    def mode(network: nn.Module, batch_statistics: bool) -> AbstractContextManager[None]:
        return nullcontext() if batch_statistics else evaluating(network)

    def state_dict(self) -> dict[str, Tensor]:
        """Return everything that a later step depends on. None of it depends on the number of ranks."""
        extras = {} if self._last_gradient is None else {"last_gradient": self._last_gradient}
        if self._scaler:
            state = self._scaler.state_dict()
            extras["scaler"] = torch.tensor([state["scale"], state["_growth_tracker"]], dtype=torch.float64)
        parts = {
            "learner": self.learner.state_dict(),
            "momentum": self.optimiser.state_dict(),
            "memory": self.memory.state_dict(),
            "trainer": extras,
        }
        return {f"{part}/{name}": tensor for part, state in parts.items() for name, tensor in state.items()}

    def go_back(self, earlier: dict[str, Tensor], keep_memory: bool) -> None:
        """Undo the steps since that state. Modules that a method has added since then stay as they are."""
        kept = ("learner/", "memory/") if keep_memory else ("learner/",)
        for hooks in self.learner.hooks:
            hooks._reset_numbers()
        now = {name: tensor.cpu() for name, tensor in self.state_dict().items() if name.startswith(kept)}
        then = {name: tensor for name, tensor in earlier.items() if not (keep_memory and name.startswith("memory/"))}
        self._last_gradient = None
        self.load_state_dict({**now, **then})
        self.encoding.graphs.forget()  # they would update the optimiser's old tensors

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        def part(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}

        load_weights(self.learner, part("learner/"))
        self.optimiser.load_state_dict(part("momentum/"))
        self.memory.load_state_dict(part("memory/"), self.ranks.device)
        extras = part("trainer/")
        if "last_gradient" in extras:
            self._last_gradient = extras["last_gradient"].to(self.ranks.device, copy=True)
        if self._scaler:
            scale, steps = extras["scaler"].tolist()
            self._scaler.load_state_dict({**self._scaler.state_dict(), "scale": scale, "_growth_tracker": int(steps)})
