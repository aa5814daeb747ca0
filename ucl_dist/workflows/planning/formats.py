"""Plans as text and as JSON."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any

from ucl_dist.runtime.console import printable
from ucl_dist.runtime.errors import listing
from ucl_dist.workflows.planning.costs import Hardware, Plan


def totals(plans: Sequence[Plan], hardware: Hardware) -> dict[str, Any]:
    """Work adds up over the runs, and the most demanding one decides the memory."""

    def over_runs(combine: Callable[[Iterable[Any]], Any], name: str) -> Any:
        values = [getattr(plan, name) for plan in plans]
        return None if None in values else combine(values)

    gpu_hours = over_runs(sum, "gpu_hours")
    busy_hours = over_runs(sum, "busy_hours")
    most = over_runs(min, "most_runs_per_gpu")
    # Enough runs that one has work for the GPU while the others' hosts prepare theirs, and a core for each.
    enough = most and busy_hours and math.ceil(over_runs(sum, "hours_alone") / busy_hours)
    return {
        "steps": over_runs(sum, "steps"),
        "crops": over_runs(sum, "crops"),
        "petaflop": over_runs(sum, "petaflop"),
        "peak_gib": over_runs(max, "peak_gib"),
        "fits": over_runs(all, "fits"),
        "fewest_gpus": over_runs(max, "fewest_gpus"),
        "shard_gib": sum({plan.shards: plan.shard_gib for plan in plans}.values()),
        "checkpoint_gib": over_runs(sum, "checkpoint_gib"),
        "gpu_hours": gpu_hours,
        "gpu_hours_estimated": None if gpu_hours is None else not all(plan.measured_by for plan in plans),
        "evaluation_hours": over_runs(sum, "evaluation_hours"),
        "busy_hours": busy_hours,
        "host_gib": over_runs(max, "host_gib"),
        "runs_per_gpu": min(enough, most, hardware.cores) if enough else None,
        "most_runs_per_gpu": most,
        "processes": hardware.processes,
        "gpu_memory_gib": hardware.gib,
    }


def as_json(plans: Sequence[Plan], hardware: Hardware) -> str:
    return json.dumps({**totals(plans, hardware), "runs": [asdict(plan) for plan in plans]}, indent=1, default=str)


def short_form(plans: Sequence[Plan], hardware: Hardware) -> str:
    total = totals(plans, hardware)
    parts = [f"{total['steps']:,} steps", f"{total['crops']:,} crops"]
    if total["peak_gib"] is not None:
        parts.append(f"a peak of {_figure(total['peak_gib'])} GiB a device")
    if total["gpu_hours"] is not None:
        parts.append(f"{_figure(total['gpu_hours'])} GPU hours ({_basis(plans)})")
    runs = f"{len(plans)} runs, " if len(plans) > 1 else ""
    return f"Plan: {runs}{', '.join(parts)}. `ucl-dist plan` tells more."


def as_text(plans: Sequence[Plan], hardware: Hardware) -> str:
    total = totals(plans, hardware)
    devices = f"{hardware.name or 'GPU'} of {hardware.gib:.3g} GiB" if hardware.has_gpus else "CPU process"
    if hardware.runs_per_gpu > 1:
        devices += f", shared by {hardware.runs_per_gpu}"
    subject = plans[0].name if len(plans) == 1 else f"{len(plans)} runs, each"
    rows = {"Steps": f"{total['steps']:,}", "Crops": f"{total['crops']:,}"}
    if total["peak_gib"] is not None:
        rows["Arithmetic"] = f"{_figure(total['petaflop'])} PFLOP"
        rows["Peak memory"] = _memory(max(plans, key=lambda plan: plan.peak_gib or 0))
    if total["fits"] is not None:
        rows["Without recomputation"] = f"{total['fewest_gpus']} or more GPUs" if total["fewest_gpus"] else "never"
    if total["host_gib"] is not None:
        rows["Host memory"] = f"{_figure(total['host_gib'])} GiB a process"
    rows["Shards"] = f"{_figure(total['shard_gib'])} GiB" if total["shard_gib"] else "none, without FFCV"
    rows["Checkpoints"] = f"{_figure(total['checkpoint_gib'])} GiB"
    if total["gpu_hours"] is not None:
        rows["GPU hours"] = f"{_figure(total['gpu_hours'])} ({_basis(plans)})"
        rows["Evaluation"] = f"{total['evaluation_hours'] / total['gpu_hours']:.0%} of that time"
        if not any(plan.measured_by for plan in plans):
            rows["Waiting for the host"] = f"{1 - total['busy_hours'] / total['gpu_hours']:.0%} of that time"
    if total["runs_per_gpu"]:
        rows["Runs per GPU"] = (
            f"{total['runs_per_gpu']} in a sweep; its memory has room for {total['most_runs_per_gpu']}"
        )

    lines = [*_table(plans), ""] if len(plans) > 1 else []
    lines += [f"{subject} on {hardware.processes} x {devices}"]
    lines += [f"  {name:<23}{value}" for name, value in rows.items()]
    if any(plan.published_sizes for plan in plans):
        lines.append("The dataset is not here, so these follow from its published sizes.")
    left_out = sorted({name for plan in plans for name in plan.left_out})
    if left_out:
        lines.append(f"Not counted, since they cannot run on shapes alone: {listing(left_out)}.")
    return printable("\n".join(lines))


def _table(plans: Sequence[Plan]) -> list[str]:
    rows = [["Run", "Steps", "Crops", "Peak GiB", "GPU hours", ""]]
    for plan in plans:
        figures = ["-" if value is None else _figure(value) for value in (plan.peak_gib, plan.gpu_hours)]
        note = "does not fit" if plan.fits is False else "recomputes" if plan.micro_batch else ""
        rows.append([plan.name, f"{plan.steps:,}", f"{plan.crops:,}", *figures, note])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), note]).rstrip()
        for name, *figures, note in rows
    ]


def _memory(plan: Plan) -> str:
    peak = f"{_figure(plan.peak_gib or 0)} GiB a device"
    if plan.micro_batch:
        peak += f", recomputing with train.micro_batch={plan.micro_batch}"
    return f"{peak}. That does not fit" if plan.fits is False else peak


def _basis(plans: Sequence[Plan]) -> str:
    sources = dict.fromkeys(plan.measured_by for plan in plans)
    if None not in sources:
        return f"at the speed of {listing(sources, 2)}"
    return "an estimate for an H100" if len(sources) == 1 else "in part an estimate for an H100"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
