"""What each run of a command will take."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from warnings import catch_warnings

import torch

from ucl_dist.config import Config
from ucl_dist.data.shards.manifest import shard_folder
from ucl_dist.data.shards.size_estimate import Outline, of_data
from ucl_dist.data.shards.status import resolve_loader
from ucl_dist.data.views.pixels import resident_bytes
from ucl_dist.engine import footprint
from ucl_dist.engine.devices import gpu_share
from ucl_dist.engine.dry_run import DryRun, NeedsValuesError, StepCost
from ucl_dist.engine.graphs.choice import repay
from ucl_dist.engine.ranks import DTYPES
from ucl_dist.experiments.grid import Planned
from ucl_dist.experiments.identity import experiment
from ucl_dist.experiments.registry import Registry
from ucl_dist.runtime.console import progress
from ucl_dist.runtime.storage import digest
from ucl_dist.workflows.planning import evaluations, room, speeds
from ucl_dist.workflows.planning.speeds import Speed, workload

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
    cores: int = 8  # of each process, or of all the runs that share a GPU
    runs_per_gpu: int = 1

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

    def shared(self, runs_per_gpu: int, cores: int, sweep: Sequence[Planned]) -> "Hardware":
        """No more runs share a GPU than the sweep has."""
        return replace(self, cores=cores, runs_per_gpu=min(runs_per_gpu, len({planned.key for planned in sweep})))


@dataclass(frozen=True)
class Plan:
    """One run's costs. What was not worked out, or does not apply, is None."""

    name: str
    steps: int
    crops: int
    shards: Path
    shard_gib: float
    published_sizes: bool  # the dataset is not here
    checkpoint_gib: float | None = None  # on disk, for the states at the ends of tasks
    petaflop: float | None = None
    peak_gib: float | None = None
    fits: bool | None = None
    micro_batch: int | None = None
    graphs: bool | None = None  # its steps are replayed as CUDA graphs
    fewest_gpus: int | None = None  # that need no recomputation
    host_gib: float | None = None  # for each process
    most_runs_per_gpu: int | None = None  # that its memory has room for
    gpu_hours: float | None = None
    evaluation_hours: float | None = None  # of those
    busy_hours: float | None = None  # of those: the GPU works, and does not wait for the host
    hours_alone: float | None = None  # its GPU hours if it shares no GPU
    measured_by: str | None = None  # if not, the hours are an estimate
    left_out: tuple[str, ...] = ()  # a plug-in's hooks that cannot run without values


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """Planning computes next to nothing, and on a busy login node a team of threads spends seconds in waiting."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Planner:
    """Plans each kind of run once, and reads each dataset's outline once."""

    def __init__(
        self, hardware: Hardware, known: list[Speed], outline: Callable[[Config], Outline] | None = None
    ) -> None:
        self._hardware = hardware
        self._speeds = known
        self._outline = outline or (lambda config: of_data(config.data))
        self._outlines: dict[Path, Outline] = {}

    @_on_one_thread()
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
        learner = dry_run.learner
        plan = replace(plan, checkpoint_gib=room.checkpoint_bytes(learner) / 2**30)
        if gpu:
            weights = sum(parameter.nbytes for parameter in learner.parameters())
            plan = replace(plan, host_gib=room.host_need(weights, outline.manifest) / 2**30)
        if not traced or not steps:
            return plan

        whole = int(hardware.gib * 2**30) if gpu and hardware.gib else None
        memory = whole and max(1, gpu_share(whole, hardware.runs_per_gpu))
        try:
            fit = footprint.fit(dry_run, hardware.processes, memory or 2**62)
        except NeedsValuesError:
            return replace(plan, left_out=("the model's steps",))
        full_steps = crops / fit.cost.crops
        plan = replace(plan, peak_gib=fit.cost.peak / 2**30, micro_batch=fit.micro_batch)
        plan = replace(plan, petaflop=full_steps * hardware.processes * fit.cost.flops / 1e15)
        if memory:
            plan = replace(plan, fits=fit.is_safe_in(memory), fewest_gpus=footprint.fewest_ranks(dry_run, memory))
        if whole and hardware.processes == 1:
            unshared = dry_run.step_cost(1, config.train.micro_batch)
            plan = replace(plan, most_runs_per_gpu=room.runs_that_fit(unshared.peak, whole))
        if gpu:
            image = evaluations.image_cost(learner.encoder, config.data.size, config.eval.batch, precision)
            crop_bytes = footprint.bytes_per_crop(learner, DTYPES[precision].itemsize)
            graphs = repay(learner, dry_run.stream, crop_bytes, hardware.processes, memory or USUAL_GIB * 2**30)
            plan = self._timed(
                replace(plan, graphs=graphs), dry_run, fit.cost, image, precision, resident_bytes(outline.manifest) > 0
            )
        return replace(plan, left_out=tuple(sorted(dry_run.failures)))

    def _timed(
        self, plan: Plan, dry_run: DryRun, step: StepCost, image: evaluations.ImageCost, precision: str, resident: bool
    ) -> Plan:
        """The slower of the host and the device sets the pace. Times are seconds, summed over the run's GPUs."""
        hardware = self._hardware
        training_busy = hardware.processes * plan.crops / step.crops * speeds.device_seconds(step, precision)
        training = max(training_busy, hardware.processes * plan.steps * speeds.host_seconds(step, bool(plan.graphs)))
        images = evaluations.images_encoded(dry_run, plan.steps)
        evaluation_busy = images * speeds.device_seconds(image, precision)
        evaluation = max(evaluation_busy, images * speeds.host_seconds_to_evaluate(image, resident, hardware.cores))
        alone = training + evaluation
        speed = self._measured(dry_run.config)
        if speed:
            alone = hardware.processes * plan.crops / speed.crops_a_second + (
                0 if speed.with_evaluation else evaluation
            )
        busy = min(training_busy + evaluation_busy, alone)
        # Runs that share a GPU take turns on it, and each needs a core to prepare its work meanwhile.
        together = min(hardware.runs_per_gpu, hardware.cores)
        total = max(busy, alone / together)
        return replace(
            plan,
            gpu_hours=total / 3600,
            evaluation_hours=min(1, evaluation / alone) * total / 3600,
            busy_hours=busy / 3600,
            hours_alone=alone / 3600,
            measured_by=f"{speed.source}, on {speed.device}" if speed and together == 1 else None,
        )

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
    data = [str(shard_folder(config.data)), config.data.loader, config.data.validation]
    return digest([keys, data, config.train.model_dump(), config.eval.model_dump()])
