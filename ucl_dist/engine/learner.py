"""Everything that is trained or saved as weights: the backbone, the objective and the strategies."""

from __future__ import annotations

import copy
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ucl_dist.config import Config
from ucl_dist.config.schema import Model
from ucl_dist.data.views.augmentation import check_augmentations
from ucl_dist.engine.cpu import avoid_narrow_strides, avoid_single_columns
from ucl_dist.engine.crop_pass import CropPass
from ucl_dist.engine.hooks import Hooks
from ucl_dist.engine.memory import Policy
from ucl_dist.engine.teacher import Teacher
from ucl_dist.models import lora, whitening
from ucl_dist.models.backbones import Backbone, batch_norms, build_backbone, check_backbone, structure
from ucl_dist.models.blocks import freeze_all_but_last
from ucl_dist.models.description import Description, Methods, Network, Part
from ucl_dist.runtime.errors import UserError, listing
from ucl_dist.runtime.seeds import generator


class Parts(Protocol):
    """Where a learner finds its parts by name: the registry, which the engine does not import."""

    objectives: dict[str, Any]
    strategies: dict[str, Any]

    def backbone(self, spec: Model) -> Backbone: ...

    def policy(self, config: Config) -> Policy | None: ...

    def promise(self, part: Any, name: str) -> Any: ...

    def in_use(self, config: Config) -> list[Part]: ...

    def plugin_of(self, title: str, name: str) -> object: ...


def from_plugins(config: Config, registry: Parts) -> list[Part]:
    return [part for part in registry.in_use(config) if registry.plugin_of(*part)]


def seed_torch(seed: int, purpose: str, *position: int) -> None:
    """Seed the host's generator and this GPU's. `torch.manual_seed` would also format a stack trace at every step."""
    number = int(generator(seed, purpose, *position).integers(2**63))
    torch.default_generator.manual_seed(number)
    if torch.cuda.is_initialized():
        torch.cuda.default_generators[torch.cuda.current_device()].manual_seed(number)


class Learner(nn.Module):
    """Owns all weights: the backbone, and the objective and the strategies with theirs. It takes no step itself."""

    def __init__(self, config: Config, registry: Parts, classes: int, tasks: int, blank: bool = False) -> None:
        """A `blank` one does not load the starting weights: a checkpoint's will follow, or only shapes count."""
        super().__init__()
        self.config = config
        self.classes = classes
        self.tasks = tasks
        self._settled: list[nn.Parameter] | None = None
        # Each part has its own seed, so that all methods start from the same backbone.
        seed_torch(config.seed, "backbone")
        network = Network.of(config, blank)
        self.backbone = build_backbone(registry.backbone(network.model), network).train()
        if config.model.frozen_statistics:
            for layer in batch_norms(self.backbone):
                layer.eval()
        self._from_plugins = from_plugins(config, registry)
        self.width, self.has_dropout = check_backbone(self.backbone, config.model.backbone, config.data.size)
        # Each size also runs on values before any dry run, since a library may cache what it computes for a size.
        for size in sorted({span.size for span in config.views.spans(config.data.size)} - {config.data.size}):
            if check_backbone(self.backbone, config.model.backbone, size).width != self.width:
                raise UserError(f"The backbone {config.model.backbone} gives smaller views features of another width.")
        if config.model.trained_blocks:
            freeze_all_but_last(self.backbone, config.model.trained_blocks)
        if config.model.whitening:
            whitening.attach(self.backbone, network, self.width)
        self._as_built = structure(self.backbone)
        for name, options in config.strategies.items():
            seed_torch(config.seed, f"backbone {name}")
            registry.strategies[name].change_backbone(options, self)
        seed_torch(config.seed, "objective")
        self.objective = registry.objectives[config.objective.name](config.objective, self)
        self.policy = registry.policy(config)
        self.strategies = nn.ModuleDict()
        for name, options in config.strategies.items():
            seed_torch(config.seed, f"strategy {name}")
            self.strategies[name] = registry.strategies[name](options, self)
        self.splits_projector = all(registry.promise(type(hooks), "leaves_projector_alone") for hooks in self.hooks)
        self._settle_methods()
        check_augmentations(config.views, config.data.size)
        if self.training_pass() is not self.backbone:
            name = f"{config.model.backbone}, as the objective {config.objective.name} encodes with it,"
            self.has_dropout |= check_backbone(self.training_pass(), name, config.data.size).has_dropout
        if config.model.whitening and not hasattr(self._scored, whitening.NAME):
            raise UserError(
                "model.whitening=true ends the backbone with a map, and a method here replaces the backbone."
            )

    @property
    def hooks(self) -> list[Hooks]:
        return [self.objective, *(cast(Hooks, strategy) for strategy in self.strategies.values())]

    @property
    def _scored(self) -> nn.Module:
        """A strategy's choice comes before the objective's."""
        return next((one for hooks in self.hooks[::-1] if (one := hooks.scored()) is not None), self.backbone)

    @property
    def encoder(self) -> nn.Module:
        """Return the network that is scored and saved. If it has adapters, this is a copy in which they are merged."""
        return lora.merged(self._scored)

    def encoder_in(self, state: dict[str, Tensor]) -> nn.Module:
        """Return a copy of `encoder` as it was in an earlier state of the trainer."""
        prefix = next(f"learner/{name}." for name, module in self.named_modules() if module is self._scored)
        network = copy.deepcopy(self._scored)
        load_weights(network, {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)})
        return lora.merged(network)

    def training_pass(self) -> nn.Module:
        """Return the backbone, within the objective's own pass if that has one."""
        return CropPass(self.backbone, self.objective) if self.objective.has_own_pass() else self.backbone

    def description(self, white: int | None, started: int) -> Description:
        """Describe `encoder` once that many tasks have been started. A method may have made another network of it."""
        methods = Methods.of(self.config.model_dump(mode="json"), self.classes, self.tasks, started)
        is_replaced = structure(self.encoder) != self._as_built
        return Description.of(self.config, white, self._from_plugins, methods if is_replaced else None)

    def settle(self) -> None:
        """Note the parameters, which stay the same until a task starts. A step asks for them several times."""
        self._settle_methods()
        self._settled = list(self.parameters())

    def _settle_methods(self) -> None:
        """Once all methods have had their turn to change the backbone, the teachers that follow it take its layers."""
        for hooks in self.hooks:
            hooks._note_numbers()
            for teacher in [value for value in vars(hooks).values() if isinstance(value, Teacher)]:
                teacher.fit(self.backbone)

    def start_task(self, task: int) -> None:
        self._settled = None
        for name, hooks in zip(["objective", *self.strategies], self.hooks, strict=True):
            seed_torch(self.config.seed, f"start {name}", task)
            hooks.start_task(self, task)
        self._settle_methods()

    def trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self._settled or self.parameters() if parameter.requires_grad]

    def gradients(self) -> list[Tensor]:
        """Return a gradient for each trainable parameter, between the backward pass and the update."""
        return [cast(Tensor, parameter.grad) for parameter in self.trainable()]


def load_weights(module: nn.Module, state: dict[str, Tensor]) -> None:
    """Load strictly, except that BatchNorm's step counter is never stored."""
    missing, unexpected = module.load_state_dict(state, strict=False)
    wrong = [name for name in (*missing, *unexpected) if not name.endswith("num_batches_tracked")]
    if wrong:
        raise UserError(f"The stored weights do not fit the model. They differ in {listing(wrong)}.")


def place(network: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Make all of a network's modules, new ones too, ready to run."""
    network.to(device, dtype)
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            avoid_narrow_strides(module)
            avoid_single_columns(module)
            for weight in module.parameters(recurse=False):
                weight.data = weight.data.to(memory_format=torch.channels_last) if weight.ndim == 4 else weight.data
        if isinstance(module, _BatchNorm):
            module.num_batches_tracked = None  # unused, and it would count passes, which vary with memory
