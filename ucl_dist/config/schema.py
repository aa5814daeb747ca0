"""Every key, with its type, range, default and meaning. docs/config.md is generated from this file.

A run's identity leaves out the keys that have these defaults, so never change one: change the presets instead.
"""

import json
import re
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, SerializeAsAny, model_validator

from ucl_dist.config.data import Data
from ucl_dist.config.history import History
from ucl_dist.config.scoring import Eval
from ucl_dist.config.section import Count, Location, Positive, Section, Seed, Share, Weight
from ucl_dist.config.text import flatten
from ucl_dist.config.views import Views
from ucl_dist.runtime.errors import UserError

# Keys that say where and how a run executes. They may change between its starts.
OPERATIONAL = frozenset(
    {
        "run_dir",
        "runs_dir",
        "plugins",
        "data.root",
        "data.shards",
        "data.loader",
        "data.workers",
        "data.classes",
        "data.labelled",
        "data.guard",
        "data.download",
        "model.weights",
        "train.device",
        "train.compile",
        "train.graphs",
        "train.deterministic",
        "train.timeout_minutes",
        "train.trackers",
        "train.micro_batch",
        "train.stop_after",
        "train.checkpoint_minutes",
        "train.gradient_cosine",
        "eval.batch",
        "eval.every_steps",
        *(f"history.{name}" for name in History.model_fields),
    }
)
PATHS = (
    "run_dir",
    "runs_dir",
    "plugins",
    "data.root",
    "data.shards",
    "data.classes",
    "data.labelled",
    "data.guard",
    "model.weights",
)


class Options(Section):
    """The keys of one objective, strategy or memory policy, which declares them in a subclass."""

    joins_tasks: ClassVar[bool] = False  # the stream then shuffles all tasks together


class ObjectiveOptions(Options):
    name: str
    """The objective. Naming another one drops the options that a preset set for the last."""


def regular_expression(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"{text} is no regular expression: {error}") from None
    return text


def _source_rule(rule: str) -> str:
    if not (int(rule) if rule.isdecimal() else rule == "folders" or re.compile(regular_expression(rule)).groups):
        raise ValueError("stream.sources is `folders`, a number above 0, or a regular expression with a group")
    return rule


class Stream(Section):
    mode: Literal["online", "offline"] = "online"
    """`online`: one pass, in batches that ignore task boundaries. `offline`: `epochs` over each task."""
    order: str = "sequential"
    """How tasks follow each other: `sequential`, `blurred`, `imbalanced`, `iid` or a plug-in's order."""
    options: Any = Field({})
    """The keys of a [plug-in's order](extending.md#a-streams-order), as in `stream.options.width=3`."""
    sources: Annotated[str, BeforeValidator(str), AfterValidator(_source_rule)] | None = None
    """[Which images are frames of one recording](methods.md#temporal-positives): `folders`, a regular expression for
    the files' names, or a number of consecutive images."""
    batch: Annotated[int, Field(ge=2)] = 100
    """Stream images in a batch, over all processes."""
    repeats: Count = 1
    """Optimiser steps for each batch: the K of online rehearsal."""
    epochs: Count = 1
    """Passes over each task, offline."""
    per_task: Annotated[int, Field(ge=2)] | None = None
    """Draw at most this many images of a task."""
    shuffle: bool = True
    """Shuffle inside a task. Otherwise images come in the dataset's order."""
    blur: Annotated[float, Field(gt=0, le=0.5)] = 0.25
    """`blurred`: the share of a task, on each side of a boundary, that mixes with its neighbour."""
    short_tasks: tuple[Annotated[int, Field(ge=0)], ...] = ()
    """`imbalanced`: the tasks that are cut short, counted from 0."""
    short_share: Share = 0.5
    """`imbalanced`: the share that a short task keeps."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.mode == "online" and self.epochs != 1:
            raise ValueError("an online stream makes one pass; for epochs, set stream.mode=offline")
        if self.mode == "offline" and self.order == "blurred":
            raise ValueError("offline tasks have sharp boundaries; a blurred stream needs stream.mode=online")
        if (self.order == "imbalanced") != bool(self.short_tasks) and self.order != "iid":
            raise ValueError("stream.order=imbalanced and stream.short_tasks go together")
        return self


def _typed(value: Any) -> Any:
    """No schema knows an argument's type, so text that is a JSON value becomes one."""
    if isinstance(value, list | tuple):
        return [_typed(one) for one in value]
    if isinstance(value, dict):
        return {name: _typed(one) for name, one in value.items()}
    with suppress(ValueError, TypeError):
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    return value


def _arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    for name in arguments:
        if name.startswith(("pretrained", "weights", "checkpoint_path", "cache_dir")):
            raise ValueError(f"model.args.{name} would load weights: use model.pretrained or model.weights")
    return _typed(arguments)


class Model(Section):
    backbone: str = "resnet18"
    """The network whose features are evaluated: `resnet18`, `torchvision/NAME`, `timm/NAME`, a name on the Hugging Face
    hub, a model's folder, or a plug-in's."""
    args: Annotated[dict[str, Any], AfterValidator(_arguments)] = Field({})
    """Keyword arguments for a torchvision, timm or transformers backbone, as in `model.args.patch_size=4`."""
    pretrained: bool = False
    """Start a torchvision or timm backbone from its published weights, with their preprocessing."""
    weights: Location | None = None
    """Start from these: a safetensors file, a PyTorch checkpoint, a model's folder, an export or a run."""
    weights_prefix: str | None = None
    """Where the backbone lies in that file, as in `student.backbone`. Default: found by its keys."""
    weights_checksum: str | None = None
    """The start of that file's SHA-256, by which a run knows it. Default: taken from the file."""
    stem: Literal["cifar", "imagenet"] = "cifar"
    """`resnet18`'s first layer: 3 x 3 at stride 1, or 7 x 7 at stride 2 with max-pooling."""
    width: Annotated[int, Field(ge=1, le=1024)] = 64
    """`resnet18`'s channels in the first stage. Features are 8 times as wide."""
    blocks: Annotated[int, Field(ge=1, le=64)] = 2
    """`resnet18`'s blocks in each of the four stages."""
    zero_residual: bool = False
    """Start each of `resnet18`'s blocks as the identity."""
    norm: Literal["batch", "group"] = "batch"
    """`resnet18`'s normalisation. GroupNorm has groups of at least 4 channels, and at most 32 groups."""
    activation: Literal["relu", "mish"] = "relu"
    """`resnet18`'s activation."""
    bn_views: Count | None = None
    """Views that BatchNorm normalises together, over all of a step's images. Default: all views."""
    frozen_statistics: bool = False
    """The backbone's BatchNorm normalises by the statistics that it starts with, in training too."""
    trained_blocks: Count | None = None
    """Train only this many of the backbone's last blocks, and what follows them. Default: all of it."""
    whitening: bool = False
    """End the encoder with a [linear map](continuing.md#the-map). It is the identity until an update fits it."""
    projector_hidden: Count | None = None
    """The projector's hidden width. Default: that of the objective's paper."""
    projector_dim: Annotated[int, Field(ge=2)] | None = None
    """The projector's output width. Default: that of the objective's paper."""
    predictor_hidden: Count | None = None
    """The predictor's hidden width, where there is one. Default: that of the objective's paper."""

    @property
    def is_pretrained(self) -> bool:
        return self.pretrained or self.weights is not None

    def without_weights(self) -> Self:
        """Return the keys of a network whose weights will be overwritten."""
        return self.model_copy(update={"pretrained": False, "weights": None})

    @model_validator(mode="after")
    def _one_start(self) -> Self:
        if self.pretrained and self.weights:
            raise ValueError("model.pretrained and model.weights both give the starting weights: drop one")
        if (self.weights_prefix or self.weights_checksum) and not self.weights:
            raise ValueError("model.weights_prefix and model.weights_checksum are for model.weights")
        return self


class Memory(Section):
    policy: str = "none"
    """Which images the replay memory keeps: one of the policies below, a plug-in's, or `none`."""
    capacity: Annotated[int, Field(ge=2)] = 1024
    """How many it keeps."""
    batch: Annotated[int, Field(ge=2)] | None = None
    """How many a step draws from it, over all processes. Default: `stream.batch`."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """`similarity`: the weight of an item's stored feature when a new one arrives."""
    views: Count | None = None
    """`similarity`: how many views' projections are averaged into that feature. Default: all."""
    options: dict[str, Any] = Field({})
    """The keys of a [plug-in's policy](extending.md#a-memory-policy), as in `memory.options.share=0.5`."""


class Optimizer(Section):
    name: Literal["sgd", "lars", "adamw", "muon"] = "sgd"
    """SGD with momentum, the same inside clipped LARS, AdamW, or Muon for matrices with AdamW for the rest."""
    lr: Positive = 0.03
    """The learning rate. It is never scaled by batch size or process count."""
    head_lr: Positive | None = None
    """The rate of all that is trained outside the backbone, such as the projector. Default: `lr`."""
    relative_lr: Positive | None = None
    """AdamW: the rate of each of the backbone's tensors is at most this times its root mean square."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """SGD's or Muon's momentum, and AdamW's first beta. Its second is 0.999."""
    weight_decay: Weight = 1e-4
    """LARS, AdamW and Muon leave biases and normalisation layers undecayed; SGD decays everything."""
    eta: Positive = 0.005
    """LARS's trust coefficient."""
    clip: Positive | None = None
    """Scale the gradient down to at most this norm, after strategies have changed it."""
    clip_each: Positive | None = None
    """The same for each tensor by itself, as DINO does. It comes first."""
    schedule: Literal["constant", "cosine"] = "constant"
    """`cosine` falls to zero over the stream online, and over each task offline."""
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of that span over which the rate first rises from zero."""


class Update(Section):
    enabled: bool = False
    """Make each task [an update](continuing.md#accepted-or-rejected): fit the map, then keep the best encoder."""
    steps: Annotated[int, Field(ge=0)] = 60
    """A task with fewer batches than this gets further passes. With 0, nothing is trained."""
    passes: Count = 3
    """The most passes that a small task gets in that way."""


class Train(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is a GPU where there is one."""
    precision: Literal["auto", "bf16", "fp16", "fp32", "fp64"] = "auto"
    """`auto` is `bf16` on GPUs that have it, `fp16` on older ones and `fp32` on a CPU. `fp64` is for checks."""
    compile: Literal["auto", "true", "false"] = "auto"
    """Compile the backbone. `auto` does so on GPUs that can, for runs that repay it."""
    graphs: Literal["auto", "true", "false"] = "auto"
    """On a GPU, replay the networks' passes and the update as CUDA graphs. `auto` does so for small steps."""
    deterministic: bool = False
    """On a GPU, use only kernels that give the same bits every time. They are slower. A CPU's always do."""
    micro_batch: Count | None = None
    """Beyond this many crops a device, recompute activations. The result stays. Default: only if a step must."""
    stop_after: Annotated[int, Field(ge=0)] | None = None
    """Save and exit 0 once this many optimiser steps are done."""
    checkpoint_minutes: Weight = 10.0
    """The time between checkpoints. There is also one on a signal, and at each task's end unless they are many."""
    timeout_minutes: Positive = 15.0
    """How long a rank waits for one that does not answer, before it ends the run."""
    gradient_cosine: bool = False
    """Log the cosine between the gradients of consecutive steps."""
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Also send the curves to these. Each is an extra of the same name."""

    def possible_precisions(self, gpu: bool) -> set[str]:
        """Return what this setting stands for, on any GPU or on a CPU."""
        return {self.resolved_precision(gpu, has_bf16) for has_bf16 in (True, False)}

    def resolved_precision(self, gpu: bool, has_bf16: bool) -> str:
        if self.precision == "fp16" and not gpu:
            raise UserError("train.precision=fp16 needs a GPU. On a CPU, use bf16 or fp32.")
        if self.precision != "auto":
            return self.precision
        return "fp32" if not gpu else "bf16" if has_bf16 else "fp16"


class Config(Section):
    seed: Seed = 0
    """Decides weights, stream order, views and replay."""
    run_dir: Location | None = None
    """The run's folder. Default: the one in `runs_dir` that has its identity. In a sweep, `runs_dir` itself."""
    runs_dir: Location | None = None
    """The folder for runs that have no `run_dir`. Default: `./runs`."""
    plugins: tuple[Location, ...] = ()
    """Python files with objectives, strategies and other [parts of your own](extending.md)."""
    paper: Literal["cassle", "budget", "cmp"] | None = None
    """A benchmark sets this. Methods' presets then take that paper's settings, and tables its name."""
    data: Data = Data()
    stream: Stream = Stream()
    views: Views = Views()
    model: Model = Model()
    objective: SerializeAsAny[ObjectiveOptions]
    strategies: dict[str, SerializeAsAny[Options]] = Field({})
    memory: Memory = Memory()
    optimizer: Optimizer = Optimizer()
    update: Update = Update()
    train: Train = Train()
    eval: Eval = Eval()
    history: History = History()

    @property
    def joint(self) -> bool:
        """Return whether all tasks are learned together, so that nothing can be forgotten."""
        return self.stream.order == "iid" or any(options.joins_tasks for options in self.strategies.values())

    @property
    def knows_tasks(self) -> bool:
        """Return whether methods are told task ids and boundaries."""
        return self.stream.mode == "offline" and not self.joint

    @property
    def replay_batch(self) -> int:
        return self.memory.batch or self.stream.batch

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.update.enabled and not self.model.whitening:
            raise ValueError("update.enabled=true fits the encoder's map, so it needs model.whitening=true")
        if self.update.enabled and (self.joint or self.stream.order == "blurred"):
            raise ValueError("updates take one task after another. To mix tasks, set update.enabled=false")
        count = self.views.count
        if self.model.bn_views and count % self.model.bn_views:
            raise ValueError(f"model.bn_views={self.model.bn_views} must divide views.count={count}")
        if self.memory.views and self.memory.views > count:
            raise ValueError(f"memory.views={self.memory.views} is above views.count={count}")
        return self


DEFAULTS = flatten(Config.model_validate({"objective": {"name": ""}}).model_dump())
