"""What each run of a command will take."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from warnings import catch_warnings

import torch

from ucl_dist.config import Config
from ucl_dist.data.shards.build import resolve_loader
from ucl_dist.data.shards.manifest import shard_folder
from ucl_dist.data.shards.outline import Outline, of_data
from ucl_dist.engine import footprint
from ucl_dist.engine.dry_run import DryRun, NeedsValuesError
from ucl_dist.experiments.identity import experiment
from ucl_dist.experiments.registry import Registry
from ucl_dist.experiments.sweeps import Planned
from ucl_dist.runtime.console import progress
from ucl_dist.runtime.storage import digest
from ucl_dist.workflows.planning.speeds import Speed, estimated_seconds, workload

USUAL_GIB = 80
# Runs that differ only in these cost the same.
FREE_KEYS = ("seed", "optimizer.lr", "optimizer.weight_decay")
# Tracing a step takes seconds, so the short form leaves it out for a sweep with more kinds of run than this.
FEW = 4


@dataclass(frozen=True)
class Hardware:
    """What each run is planned for."""

    processes: int
    has_gpus: bool
    gib: float | None  # of a GPU, if that is known or assumed
    name: str | None  # of the GPU, or a part of it

    @classmethod
    def asked_for(
        cls, nodes: int, gpus_per_node: int, gib: float | None = None, name: str | None = None, look_here: bool = True
    ) -> "Hardware":
        """With `look_here`, what is not given is that of this machine's GPU, or else usual."""
        processes = nodes * max(1, gpus_per_node)
        if not gpus_per_node:
            return cls(processes, False, None, None)
        with catch_warnings(action="ignore"):
            if look_here and name is None and torch.cuda.is_available():
                here = torch.cuda.get_device_properties(0)
                if gib is None or abs(gib * 2**30 / here.total_memory - 1) < 0.1:
                    gib = gib or here.total_memory / 2**30
                    name = here.name
        return cls(processes, True, gib or (USUAL_GIB if look_here else None), name)


@dataclass(frozen=True)
class Plan:
    """One run's costs. What was not worked out, or does not apply, is None."""

    name: str
    steps: int
    crops: int
    shards: Path
    shard_gib: float
    published_sizes: bool  # the dataset is not here
    petaflop: float | None = None
    peak_gib: float | None = None
    fits: bool | None = None
    micro_batch: int | None = None
    fewest_gpus: int | None = None  # that need no recomputation
    gpu_hours: float | None = None
    measured_by: str | None = None  # if not, the hours are an estimate
    left_out: tuple[str, ...] = ()  # a plug-in's hooks that cannot run without values


class Planner:
    """Plans each kind of run once, and reads each dataset's outline once."""

    def __init__(
        self, hardware: Hardware, speeds: list[Speed], outline: Callable[[Config], Outline] | None = None
    ) -> None:
        self._hardware = hardware
        self._speeds = speeds
        self._outline = outline or (lambda config: of_data(config.data))
        self._outlines: dict[Path, Outline] = {}

    def plan(self, sweep: Sequence[Planned], detailed: bool) -> list[Plan]:
        kinds = {_kind(planned.config): planned.config for planned in sweep}
        plans = {}
        with progress("Planning", len(kinds)) if len(kinds) > 1 else nullcontext(lambda _: None) as advance:
            for kind, config in kinds.items():
                plans[kind] = self._plan(config, traced=detailed or len(kinds) <= FEW)
                advance(1)
        return [replace(plans[_kind(planned.config)], name=planned.name) for planned in sweep]

    def _plan(self, config: Config, traced: bool) -> Plan:
        hardware = self._hardware
        folder = shard_folder(config.data)
        if folder not in self._outlines:
            self._outlines[folder] = self._outline(config)
        outline = self._outlines[folder]
        gpu = hardware.has_gpus and config.train.device != "cpu"
        precision = config.train.resolved_precision(gpu, has_bf16=True)
        dry_run = DryRun(config, Registry(config.plugins), outline.manifest, "cuda" if gpu else "cpu", precision)
        steps, crops = dry_run.totals()
        shard_gib = outline.shard_bytes / 2**30 if resolve_loader(config.data) == "ffcv" else 0
        plan = Plan("", steps, crops, folder, shard_gib, outline.published)
        if not traced or not steps:
            return plan

        memory = int(hardware.gib * 2**30) if gpu and hardware.gib else None
        try:
            fit = footprint.fit(dry_run, hardware.processes, memory or 2**62)
        except NeedsValuesError:
            return replace(plan, left_out=("the model's steps",))
        full_steps = crops / fit.cost.crops
        plan = replace(plan, peak_gib=fit.cost.peak / 2**30, micro_batch=fit.micro_batch)
        plan = replace(plan, petaflop=full_steps * hardware.processes * fit.cost.flops / 1e15)
        if memory:
            plan = replace(plan, fits=fit.cost.peak <= memory, fewest_gpus=footprint.fewest_ranks(dry_run, memory))
        if gpu:
            speed = self._measured(config)
            seconds = crops / speed.crops_a_second if speed else full_steps * estimated_seconds(fit.cost, precision)
            source = f"{speed.source}, on {speed.device}" if speed else None
            plan = replace(plan, gpu_hours=hardware.processes * seconds / 3600, measured_by=source)
        return replace(plan, left_out=tuple(sorted(dry_run.failures)))

    def _measured(self, config: Config) -> Speed | None:
        hardware = self._hardware
        precisions = config.train.possible_precisions(gpu=True)
        workloads = {workload(experiment(config), one) for one in precisions}
        for speed in reversed(self._speeds):
            same_device = (hardware.name or "").lower() in speed.device.lower() and not speed.device.endswith(" CPU")
            if same_device and speed.workload in workloads and speed.processes == hardware.processes:
                return speed
        return None


def _kind(config: Config) -> str:
    keys = {key: value for key, value in experiment(config).items() if key not in FREE_KEYS}
    return digest([keys, str(shard_folder(config.data)), config.data.loader, config.train.model_dump()])
