"""What users wait for besides steps: each command from its start, beside the script that they would write instead."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.images import Dataset
from benchmarks.processes import command_seconds
from benchmarks.timing import CPU_TIME, GPU, TOY, in_turns, sized
from ucl_dist.data.shards.build import prepare
from ucl_dist.experiments.loading import load_config
from ucl_dist.experiments.runs import START, Run
from ucl_dist.workflows.training import train

Figures = dict[str, float]

FEW = sized(Dataset(224, 160, 40, classes=2), Dataset(224, 4, 4, classes=2))
MANY = sized(Dataset(224, *((16_000, 4_000) if GPU else (1_200, 300)), classes=2), FEW)
TO_BUILD = sized(Dataset(224, 16_000, 4_000, classes=2), FEW)
FEW_TINY = Dataset(32, *sized((400, 100), (30, 20)), classes=10, is_distinct=True)
MANY_TINY = sized(Dataset(32, 20_000, 5_000, classes=100, is_distinct=True), FEW_TINY)
TO_PROBE = sized(Dataset(32, 10_000, 2_500, classes=50, is_distinct=True), FEW_TINY)
BATCH = sized(128 if GPU else 32, 2)

ours = partial(command_seconds, "ucl_dist")


def usual(script: str, *words: object, until: Path | None = None) -> float:
    return command_seconds(f"benchmarks.usual.{script}", *words, until=until)


def build(images: Dataset, work: Path, rounds: int) -> Figures:
    root = images.root(work)
    out = work / "built"
    own = partial(ours, "build", "-c", "folder_seq", f"data.root={root}", f"data.shards={out}", "data.tasks=2")
    other = partial(usual, "build", root, out, "raw" if images.stored == 32 else "jpg")
    return in_turns({"ours": _without(out, own), "usual": _without(out, other)}, rounds)


def score(protocol: str, images: Dataset, work: Path, rounds: int) -> Figures:
    """Of the trained and the starting encoder. The trained one's accuracy shows that both did the same work."""
    run = _trained(images, work)
    kept = run.path / "evaluations"
    out = work / "scores.json"
    words = ["eval.bank_per_class=null", "eval.test_per_class=null", *(["--linear"] if protocol == "linear" else [])]
    encoders = [run.encoder(name) for name in (run.encoder_name("last"), START)]
    other = partial(usual, "score", protocol, images.root(work), images.stored, out, *encoders)
    laps = in_turns(
        {"ours": _without(run.store, _without(kept, partial(ours, "eval", run.path, *words))), "usual": other}, rounds
    )
    [own] = (json.loads(path.read_text()) for path in kept.glob("*.json"))
    summary = own["linear"] if protocol == "linear" else own["knn"]["all_classes"]
    return {**laps, "our_accuracy": summary["accuracy"], "usual_accuracy": json.loads(out.read_text())[0][protocol]}


def embed(images: Dataset, work: Path, rounds: int) -> Figures:
    """`difference` is that of the two results, as a share of their norm."""
    run = _trained(FEW, work)
    folder = images.root(work) / "train"
    outs = work / "ours.npz", work / "usual.npz"
    own = partial(ours, "embed", run.path, folder, "--out", outs[0])
    other = partial(usual, "embed", run.encoder(run.encoder_name("last")), folder, images.stored, outs[1])
    laps = in_turns({"ours": own, "usual": other}, rounds)
    first, second = (np.load(out)["features"] for out in outs)
    return {**laps, "difference": float(np.linalg.norm(first - second) / (np.linalg.norm(second) + 1e-30))}


def plan(step: tuple[str, int, int], work: Path, rounds: int) -> Figures:
    """`step` is a benchmark, the crops of its step, and their size."""
    benchmark, *shape = step
    own = partial(ours, "plan", "-c", benchmark, f"data.root={work / 'absent'}")
    return in_turns({"ours": own, "usual": partial(usual, "plan", *shape)}, rounds)


def first_step(images: Dataset, work: Path, rounds: int) -> Figures:
    """Until the first loss is in the log. The shards are there, and `unscored` goes without the start's score."""
    keys = [*_keys(images, work), f"stream.batch={BATCH}"]
    prepare(load_config(["folder_split"], keys).data)
    run = work / "first-step"
    log = run / "metrics.jsonl"

    def other(start: str) -> float:
        run.mkdir()
        return usual("first_step", images.root(work), images.stored, BATCH, log, start, until=log)

    own = partial(ours, "train", "-c", "folder_split", *keys, f"run_dir={run}", "train.stop_after=1", until=log)
    contenders = {"ours": own, "usual": partial(other, "scored"), "unscored": partial(other, "unscored")}
    return in_turns({name: _without(run, command) for name, command in contenders.items()}, rounds)


def _without(folder: Path, command: Callable[[], float]) -> Callable[[], float]:
    """So that a command finds nothing of its last result."""

    def afresh() -> float:
        shutil.rmtree(folder, ignore_errors=True)
        return command()

    return afresh


def _keys(images: Dataset, work: Path) -> list[str]:
    return [*images.keys(work), "data.tasks=1", f"data.size={images.stored}"]


def _trained(images: Dataset, work: Path) -> Run:
    """One step of timm's ResNet-18, so that the usual scripts can load the same weights."""
    keys = ["model.backbone=timm/resnet18", "views.mean=[0.485,0.456,0.406]", "views.std=[0.229,0.224,0.225]"]
    keys += ["stream.per_task=4", "stream.batch=4", "stream.epochs=1", "eval.bank_per_class=1", "eval.test_per_class=1"]
    keys += ["model.projector_hidden=64", "model.projector_dim=64", "train.compile=false"]
    folder = work / "runs" / images.root(work).name
    return train(load_config(["folder_split"], [*_keys(images, work), *keys, f"run_dir={folder}"]))


# For each wait: the library that it is compared with, how it is measured, and its inputs.
WAITS: dict[str, tuple[str, Callable[..., Figures], dict[str, Any]]] = {
    "build": ("ffcv", build, {"small": FEW, "large": TO_BUILD, "tiny_images": MANY_TINY}),
    "eval": ("timm", partial(score, "knn"), {"small": FEW, "large": MANY}),
    "embed": ("timm", embed, {"small": FEW, "large": MANY}),
    "linear": ("timm", partial(score, "linear"), {"small": FEW_TINY, "large": TO_PROBE}),
    "plan": ("torch", plan, {"small": ("cifar10_split", 256, 32), "large": ("imagenet100_seq", 4000, 224)}),
    "first_step": ("lightly", first_step, {"small": FEW, "large": MANY}),
}


def measure(wait: str, size: str, work: Path) -> Figures:
    """Seconds. A small input is mostly imports, whose time on the clock varies, so it takes three rounds."""
    _, function, inputs = WAITS[wait]
    return function(inputs[size], work, 3 if size == "small" and not (TOY or CPU_TIME) else 1)
