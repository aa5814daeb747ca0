"""A run's graphs: which calls get one, and when a graph is trusted."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from ucl_dist.engine.graphs.captured import Captured, Function
from ucl_dist.engine.graphs.snapshot import Snapshot
from ucl_dist.engine.ranks import Ranks
from ucl_dist.models import heads
from ucl_dist.runtime.causes import first_line

log = logging.getLogger(__name__)

EAGER_CALLS = 3  # of one kind, before it is captured
MOST_STATES = 4  # of one network, such as training and evaluation. With more, it changes too often to repay a graph
# Of a tensor's norm. A replay runs the eager call's kernels, of which some add in an order that varies.
TOLERANCE = {"bf16": 1e-2, "fp16": 1e-2, "fp32": 1e-3, "fp64": 1e-9}


@dataclass
class _Kind:
    """Calls that one graph could serve. It is captured at one call, and proved at the next, on that call's inputs."""

    name: str
    snapshot: Snapshot | None  # of a pass's network, unless no snapshot could vouch for it
    is_shared: bool  # it has collectives, so all ranks must treat it alike
    stays_eager: bool = False
    calls: int = 0
    captured: Captured | None = None
    held: int = 0  # bytes
    is_trusted: bool = False


class Graphs:
    """Runs a function eagerly or by its graph, with the same result. Outside `serving`, every call is eager."""

    def __init__(self, ranks: Ranks, memory: int = 0, any_layers: bool = False, patience: int = 2) -> None:
        """The graphs may hold `memory` bytes, so by default there are none. `any_layers` takes in those of plug-ins.

        A kind of call is forgotten after `patience` steps without one, since it may keep a network alive.
        """
        self._ranks = ranks
        self._memory = memory
        self._any_layers = any_layers
        self._patience = patience
        self._is_serving = False
        self._failed: set[str] = set()
        self._steps = 0
        self.forget()

    def forget(self) -> None:
        """Drop all graphs, and with them the networks that a new task may have replaced."""
        self._kinds: dict[Hashable, list[_Kind]] = {}
        self._last_called: dict[Hashable, int] = {}

    @contextmanager
    def serving(self, wanted: bool) -> Iterator[None]:
        """Serve one step. Methods call their heads themselves, so those are told to come here."""
        if not (wanted and self._memory):
            yield
            return
        self._steps += 1
        self._is_serving = True
        token = heads.RUNNER.set(self._run_head)
        try:
            yield
        finally:
            heads.RUNNER.reset(token)
            self._is_serving = False
            self._end_step()

    @contextmanager
    def pausing(self) -> Iterator[None]:
        """Calls within the block are eager. A head inside another network, for one, belongs to that one's pass."""
        was_serving, self._is_serving = self._is_serving, False
        try:
            yield
        finally:
            self._is_serving = was_serving

    def run_pass(
        self, name: str, network: nn.Module, key: Hashable, function: Function, *inputs: Tensor, shared: bool = False
    ) -> Tensor:
        """`function(*inputs)`, which runs `network`. The `key` stands for whatever else the function depends on."""
        if not self._is_serving or _is_transformed():
            return self._eagerly(function, inputs)
        dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
        if dtype:
            # A graph's function is also called in a backward pass, and must not read a cast that an earlier call made.
            function = partial(_under_autocast, dtype, function)
        tensors = [(one.shape, one.dtype, one.requires_grad) for one in inputs]
        kinds = self._kinds_of((name, network, key, dtype, torch.is_grad_enabled(), *tensors))
        for kind in kinds:
            if kind.snapshot is None:
                return self._eagerly(function, inputs)
            if kind.snapshot.holds():
                return self._run(kind, function, inputs, kind.snapshot.buffers.copy)
        if len(kinds) < MOST_STATES:
            snapshot = Snapshot(network)
            is_opaque = snapshot.is_hooked() or (snapshot.has_unknown_layers() and not self._any_layers)
            kinds.append(_Kind(name, None if is_opaque else snapshot, shared, calls=1))
        return self._eagerly(function, inputs)

    def run_update(
        self, key: Hashable, function: Function, inputs: Sequence[Tensor], state: Callable[[], Sequence[Tensor]]
    ) -> Tensor:
        """`function(*inputs)`, which changes the tensors of `state()` in place. The `key` has their addresses."""
        if not self._is_serving:
            return function(*inputs)
        kinds = self._kinds_of(key)
        if not kinds:
            kinds.append(_Kind("the update", None, is_shared=False))
        return self._run(kinds[0], function, inputs, state)

    def _run_head(self, head: heads.Head, features: Tensor) -> Tensor:
        if not features.is_cuda:
            return head.compute(features)
        return self.run_pass("a head", head, None, head.compute, features)

    def _kinds_of(self, key: Hashable) -> list[_Kind]:
        self._last_called[key] = self._steps
        return self._kinds.setdefault(key, [])

    def _all_kinds(self) -> Iterator[_Kind]:
        return chain.from_iterable(self._kinds.values())

    def _end_step(self) -> None:
        for key in [key for key, step in self._last_called.items() if self._steps - step >= self._patience]:
            del self._kinds[key], self._last_called[key]
        for kind in self._all_kinds():
            if kind.captured:
                kind.captured.awaited = None

    def _run(
        self, kind: _Kind, function: Function, inputs: Sequence[Tensor], state: Callable[[], Sequence[Tensor]]
    ) -> Tensor:
        if not kind.is_trusted and not kind.stays_eager and kind.name not in self._failed:
            kind.calls += 1
            with self.pausing():
                if kind.captured:
                    self._prove(kind, kind.captured, function, inputs)
                elif kind.calls > EAGER_CALLS:
                    self._capture(kind, Captured(function, inputs, state(), kind.snapshot), inputs)
        # A second call before the first one's backward pass would overwrite its activations.
        if kind.is_trusted and kind.captured and kind.captured.awaited is None:
            return kind.captured(*inputs)
        return self._eagerly(function, inputs)

    def _capture(self, kind: _Kind, captured: Captured, inputs: Sequence[Tensor]) -> None:
        if self._any(kind, not captured.rehearse(inputs)):
            kind.stays_eager = True
            return
        torch.cuda.empty_cache()  # a capture cannot take back what the allocator holds
        before = torch.cuda.memory_reserved()
        problem = None
        try:
            captured.capture()
        except Exception as error:  # whatever a network does that a capture forbids
            problem = f"cannot be captured: {first_line(error)}"
        held = torch.cuda.memory_reserved() - before
        if not problem and held + sum(other.held for other in self._all_kinds()) > self._memory:
            problem = f"would hold {held / 2**30:.2g} GiB, which eager steps may need"
        if self._passes(kind, problem):
            kind.captured = captured
            kind.held = held

    def _prove(self, kind: _Kind, captured: Captured, function: Function, inputs: Sequence[Tensor]) -> None:
        expected = captured.effects(function, inputs)
        try:
            is_wrong = captured.replayed_effects(inputs).differ_from(expected, TOLERANCE[self._ranks.precision])
            problem = "gives another result than its eager form" if is_wrong else None
        except RuntimeError as error:
            problem = f"cannot be replayed: {first_line(error)}"
        kind.is_trusted = self._passes(kind, problem)
        if kind.is_trusted:
            log.debug("The CUDA graph of %s is proved.", kind.name)
        else:
            kind.captured = None
            kind.held = 0

    def _passes(self, kind: _Kind, problem: str | None) -> bool:
        if not self._any(kind, problem is not None):
            return True
        self._failed.add(kind.name)
        message = "The CUDA graph of %s %s\nThe run goes on without it, and its results are the same."
        log.warning(message, kind.name, (problem or "fails on another rank").rstrip(".") + ".")
        return False

    def _any(self, kind: _Kind, flag: bool) -> bool:
        return bool(self._ranks.all_max([int(flag)])[0]) if kind.is_shared else flag

    def _eagerly(self, function: Function, inputs: Sequence[Tensor]) -> Tensor:
        with self.pausing():
            return function(*inputs)


def _is_transformed() -> bool:
    """Return whether the caller has changed what a pass does, as by `vmap`, `checkpoint` or inference mode."""
    saves_otherwise = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    return saves_otherwise or torch._C._are_functorch_transforms_active() or torch.is_inference_mode_enabled()


def _under_autocast(dtype: torch.dtype, function: Function, *inputs: Tensor) -> Tensor:
    with torch.autocast("cuda", dtype, cache_enabled=False):
        return function(*inputs)
