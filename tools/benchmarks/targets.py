"""The speeds and sizes that ucl-dist aims at, read off a benchmark's measurements."""

from typing import Any

from benchmarks.timing import GPU
from benchmarks.waits import WAITS
from benchmarks.workloads import WORKLOADS

RESNETS = [name for name in WORKLOADS if name != "small"]
# Name, the measurement or the two whose ratio it is, and the bound.
WAITING = [
    (f"{wait}, {size}: usual / our seconds", f"waits.{wait}.{size}.usual / waits.{wait}.{size}.ours", ">= 1")
    for wait, (_, _, inputs) in WAITS.items()
    for size in inputs
]
CPU_TARGETS = [
    *WAITING,
    ("views at 32 px / torchvision", "views.32.ours / views.32.torchvision", ">= 10"),
    ("views at 224 px / torchvision", "views.224.ours / views.224.torchvision", ">= 2"),
    *((f"{name} / limit", f"steps.{name}.ours / steps.{name}.limit", ">= 0.95") for name in RESNETS),
    *((f"{name} / peer in fp32", f"steps.{name}.ours / steps.{name}.peer_fp32", ">= 1") for name in RESNETS),
    ("small / limit", "steps.small.ours / steps.small.limit", ">= 0.85"),
    ("small / peer in fp32", "steps.small.ours / steps.small.peer_fp32", ">= 1.5"),
    ("JPEG reads / ffcv.Loader", "reads.224.ours / reads.224.ffcv_loader", ">= 0.9"),
    ("resident reads at 32 px / ffcv.Loader", "reads.32.ours / reads.32.ffcv_loader", ">= 0.9"),
    ("eviction of 1,024 / step of small", "eviction.small_seconds / eviction.small_step_seconds", "<= 0.02"),
    ("eviction of 65,536, GiB", "memory.eviction_gib", "<= 1"),
    ("kNN / product and top-k", "knn.ours / knn.bare", ">= 0.8"),
    ("kNN beyond a bank of 1.28 million, GiB", "memory.bank_gib", "<= 0.93"),
    ("--help, s", "start.help", "<= 1"),
    ("config error, s", "start.config_error", "<= 1"),
    ("config error in a method's option, s", "start.method_option_error", "<= 1"),
    ("growth over tasks 10 to 50, MiB", "memory.fifty_tasks.mib", "<= 20"),
    ("growth in threads", "memory.fifty_tasks.threads", "<= 0"),
    ("growth in open files", "memory.fifty_tasks.files", "<= 0"),
    ("1,000 tasks: worst shard / its allowance", "tasks.worst_shard", "<= 1"),
    ("1,000 tasks: checkpoints and manifest / run", "tasks.saving_seconds / tasks.seconds", "<= 0.05"),
    ("4,000 crops at 224 px, GiB", "paper_step.peak_gib", "<= 22.3"),
]
GPU_TARGETS = [
    *((f"{name} / limit", f"steps.{name}.ours / steps.{name}.limit", ">= 0.9") for name in RESNETS),
    *((f"{name} / peer in fp32", f"steps.{name}.ours / steps.{name}.peer_fp32", ">= 4") for name in RESNETS[:3]),
    ("all of Seq-CIFAR-10, s", "cifar10.seconds", "<= 90"),
    ("Seq-ImageNet-100, crops/s", "steps.mcc_224.ours", ">= 16000"),
    ("Seq-ImageNet-100: evaluation / run", "scoring.share", "<= 0.1"),
    *WAITING,
]


def targets(measurements: dict[str, Any]) -> list[dict[str, Any]]:
    """`measured` and `met` are null for the other device's targets, and for parts that were not run."""

    def look_up(path: str) -> float | None:
        value: Any = measurements
        for key in path.split("."):
            value = (value or {}).get(key)
        return value

    rows = []
    for device, table in (("cpu", CPU_TARGETS), ("gpu", GPU_TARGETS)):
        for name, formula, bound in table:
            values = [look_up(path) for path in formula.split(" / ")]
            known = [value for value in values if value is not None and (device == "gpu") == GPU]
            measured = None if len(known) < len(values) else known[0] / (known[1] if len(known) > 1 else 1)
            sign = bound[:2]
            target = float(bound[2:])
            met = None if measured is None else measured >= target if sign == ">=" else measured <= target
            rows.append(
                {"name": f"{device}: {name}", "measured": measured, "bound": sign, "target": target, "met": met}
            )
    return rows
