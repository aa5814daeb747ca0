"""Giving a trainer the state that another run had at a task's end, whose methods may have been others."""

import logging
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from ucl_dist.engine import checkpoints
from ucl_dist.engine.hooks import Hooks
from ucl_dist.engine.learner import load_weights, place, seed_torch
from ucl_dist.engine.trainer import Trainer
from ucl_dist.experiments.identity import Identity, differences
from ucl_dist.models import whitening
from ucl_dist.models.lora import carried_over
from ucl_dist.runtime.errors import UserError, listing
from ucl_dist.runtime.seeds import generator

log = logging.getLogger(__name__)

MAP = f"{whitening.NAME}."
State = dict[str, Tensor]


def take_over(trainer: Trainer, state: State, then: Identity, now: Identity, started: int, steps: int) -> list[str]:
    """Load all of `state` that the trainer has a use for, and return the strategies that start afresh.

    The trainer has started the same `started` tasks. A method that starts afresh is built on the backbone as it is now.
    """
    if steps and not differences(then, now, shared_keys_only=True):  # without steps, no task had started
        trainer.load_state_dict(state)
        return []
    learner = trainer.learner
    _load_backbone(learner.backbone, _under("learner/backbone.", state), then, now)
    keeps_objective = then["objective.name"] == now["objective.name"] and _loads(learner.objective, "objective", state)
    fresh = [
        name
        for name, strategy in learner.strategies.items()
        if not (keeps_objective and f"strategies.{name}" in then and _loads(strategy, f"strategies.{name}", state))
    ]
    _build_again(trainer, fresh, not keeps_objective, started)

    kept = (
        "backbone.",
        *["objective."] * keeps_objective,
        *(f"strategies.{n}." for n in learner.strategies if n not in fresh),
    )
    has_moments = then["optimizer.name"] == now["optimizer.name"] and now["optimizer.momentum"] > 0
    shapes = {name: tensor.shape for name, tensor in _under("learner/", state).items()}
    weights = {name for name, weight in learner.named_parameters() if shapes.get(name, weight.shape) == weight.shape}
    weights = {name for name in weights if has_moments and name.startswith(kept)}
    trainer.optimiser.load_state_dict(
        {k: v for k, v in _under("momentum/", state).items() if k.partition(":")[0] in weights}
    )

    keeps_memory = _load_memory(trainer, _under("memory/", state), then, now, fresh, keeps_objective)
    new = [
        *[now["objective.name"]] * (not keeps_objective),
        *fresh,
        *["the memory"] * (now.has_memory and not keeps_memory),
    ]
    if new:
        log.info("These start afresh here, with nothing of the earlier tasks but the backbone: %s.", listing(new))
    return fresh


def check_encoder(trainer: Trainer, file: Path) -> None:
    """An update is judged against the last saved encoder, and maps from its space, so the trainer must have it."""
    saved = checkpoints.read(file)[0]
    for name, own in trainer.learner.encoder.state_dict().items():
        if name in saved and not name.startswith(MAP) and not torch.allclose(own.cpu().double(), saved[name].double()):
            raise UserError(
                "With these methods, another network would be the encoder than the one that was saved, such as a "
                f"student in place of its teacher.\nStart a new run from the saved one: model.weights={file}"
            )


def _under(prefix: str, state: State) -> State:
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def _load_backbone(backbone: nn.Module, weights: State, then: Identity, now: Identity) -> None:
    weights = carried_over(weights, backbone.state_dict())
    if bool(then.get("model.whitening")) != bool(now.get("model.whitening")):  # its map is then new, or left behind
        weights = {name: x for name, x in weights.items() if not name.startswith(MAP)}
        weights |= {name: x for name, x in backbone.state_dict().items() if name.startswith(MAP)}
    try:
        load_weights(backbone, weights)
    except (UserError, RuntimeError) as error:
        raise UserError("Cannot go on from there with these methods: one of them changes the network.") from error


def _loads(part: nn.Module, name: str, state: State) -> bool:
    """Load a method's state, unless its options now give it other layers."""
    try:
        load_weights(part, carried_over(_under(f"learner/{name}.", state), part.state_dict()))
    except (UserError, RuntimeError):
        return False
    return True


def _build_again(trainer: Trainer, strategies: list[str], objective: bool, started: int) -> None:
    """Build these methods as a learner does, so that what they copy is the trained backbone."""
    learner = trainer.learner
    config = learner.config

    def build(holder: nn.Module, name: str, purpose: str) -> None:
        old = cast(Hooks, holder.get_submodule(name))
        seed_torch(config.seed, purpose)
        new = type(old)(old.options, learner)
        holder.add_module(name, new)
        for task in range(started):
            seed_torch(config.seed, f"start {name}", task)
            new.start_task(learner, task)

    if objective:
        build(learner, "objective", "objective")
    for name in strategies:
        build(learner.strategies, name, f"strategy {name}")
    place(learner, trainer.ranks.device, trainer.ranks.dtype)
    learner.settle()
    trainer.optimiser.follow()


def _load_memory(
    trainer: Trainer, state: State, then: Identity, now: Identity, fresh: list[str], keeps_objective: bool
) -> bool:
    """Load the memory unless what is stored beside its images would be missing or stale. Return whether it did."""
    stores = any(
        getattr(trainer.learner.strategies[name], flag)
        for name in fresh
        for flag in ("stores_features", "fills_memory")
    )
    is_stale = not keeps_objective and any(name.startswith("column.") for name in state)
    if then["memory.policy"] != now["memory.policy"] or stores or is_stale:
        return False
    memory = trainer.memory
    memory.load_state_dict(state, trainer.ranks.device)
    memory.keep(np.sort(generator(now["seed"], "smaller memory").permutation(len(memory))[: memory.capacity]))
    return True
