"""How fast a run will go: as measured where that is known, and otherwise by an estimate."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ucl_dist.engine.dry_run import StepCost
from ucl_dist.experiments.grid import Planned
from ucl_dist.experiments.identity import Identity
from ucl_dist.experiments.runs import RUNS, Run, find_runs
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.storage import digest, read_text
from ucl_dist.workflows.planning.evaluations import ImageCost

BENCHMARK = Path("gpu-check.json")
# What an H100 is assumed to sustain in mixed precision: about a third and three quarters of its rated peaks.
FLOPS = 3e14
BYTES_A_SECOND = 2.5e12
# The host's times were measured with PyTorch's CUDA code and no GPU, and so leave out the driver's.
OPERATOR_SECONDS = 24e-6  # with the Python around it, and the one and a half kernels that it launches
SHARE_WITH_GRAPHS = 0.3  # of that time: what is left for plans, views and losses
IMAGE_SECONDS = 1.5e-5  # to hand a GPU an image to evaluate, unless the dataset stays there
DECODE_SECONDS = 1e-3  # of a core, for such an image
SLOWER = {"fp32": 2, "fp64": 10}
# The keys that decide the work for each crop, and sections of them.
WORKLOAD = (
    "data.size",
    "stream.batch",
    "views.count",
    "views.groups.",
    "memory.policy",
    "memory.batch",
    "objective.name",
    "model.",
    "strategies.",
)


@dataclass(frozen=True)
class Speed:
    """One that has been measured."""

    workload: str
    device: str
    processes: int
    crops_a_second: float
    source: str
    with_evaluation: bool  # a run's time has its evaluations in it, and a benchmark's has none


def workload(identity: Identity, precision: str) -> str:
    """The same for runs that take the same steps, whatever their images, seeds and rates."""
    keys = {key: value for key, value in identity.items() if key.startswith(WORKLOAD) and not key.endswith(".weight")}
    return digest([keys, precision])[:16]


def device_seconds(cost: StepCost | ImageCost, precision: str) -> float:
    """Return an H100's time for that work. The network between GPUs is left out."""
    return SLOWER.get(precision, 1) * cost.flops / FLOPS + cost.traffic / BYTES_A_SECOND


def host_seconds(cost: StepCost, graphs: bool) -> float:
    """Return the host's time for one step, which overlaps the device's."""
    return cost.operators * OPERATOR_SECONDS * (SHARE_WITH_GRAPHS if graphs else 1)


def host_seconds_to_evaluate(cost: ImageCost, stays_on_gpu: bool, cores: float) -> float:
    """Return the host's time for one image. Other threads decode, while the main one launches."""
    launching = cost.operators * OPERATOR_SECONDS
    return launching if stays_on_gpu else max(launching + IMAGE_SECONDS, DECODE_SECONDS / cores)


def known(sweep: Sequence[Planned], benchmark: Path | None = None) -> list[Speed]:
    """List speeds from a benchmark, and then from finished runs nearby. Later ones are to be preferred."""
    speeds = _of_benchmark(benchmark or BENCHMARK) if benchmark or BENCHMARK.is_file() else []
    configs = [planned.config for planned in sweep]
    homes = {config.run_dir.parent if config.run_dir else config.runs_dir for config in configs}
    siblings = [Run(marker.parent) for home in homes if home for marker in home.glob("*/run.json")]
    runs = [run for run in (*find_runs([RUNS] if RUNS.is_dir() else []), *siblings) if run.finished]
    for run in sorted(runs, key=lambda run: (run.path / "results.json").stat().st_mtime):
        with suppress(UserError, KeyError):  # a damaged run backs nothing
            speeds += _of_run(run)
    return speeds


def _of_run(run: Run) -> list[Speed]:
    results = run.results()
    record = run.record()
    (device, processes), *others = {(start["device"], start["processes"]) for start in record["starts"]}
    shared_its_gpu = any(start.get("runs_on_gpu", 1) > 1 for start in record["starts"])
    if others or shared_its_gpu or not results["seconds"] or not results["crops"]:
        return []
    speed = results["crops"] / results["seconds"]
    return [Speed(workload(record["identity"], results["precision"]), device, processes, speed, str(run.path), True)]


def _of_benchmark(path: Path) -> list[Speed]:
    try:
        written = json.loads(read_text(path))
        steps = [step for step in written["measurements"].get("steps", {}).values() if "workload" in step]
        return [Speed(step["workload"], written["device"], 1, step["ours"], str(path), False) for step in steps]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not what tools/bench.py writes. Remove it, or name another.") from error
