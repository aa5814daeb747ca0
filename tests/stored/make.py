"""Writes an archive of runs in today's formats, from generated images: `python -m tests.stored.make NAME [WORD...]`.

It holds a stopped run of every method, or of those with one of the words, with the losses that it goes on to. It
also holds a few finished ones, an export of each, the features that each was scored by, and shards.
"""

import contextlib
import json
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np

from tests.images import write_classes, write_image
from ucl_dist.cli import main
from ucl_dist.workflows.loop import Loop

SMALLEST = """
stream: {batch: 5, per_task: 10, epochs: 1}
data: {root: images, size: 8, tasks: 3, loader: direct}
model: {stem: cifar, width: 1}
optimizer: {lr: 3e-6}
train: {precision: fp64, device: cpu}
"""
NARROW = "model.projector_hidden=3 model.projector_dim=3"
PLUGIN = """from ucl_dist.strategies.strategy import Strategy

class Mine(Strategy):
    def loss(self, step):
        return {"mine": step.features["main"].square().mean()}

STRATEGIES = {"mine": Mine}
"""
OFFLINE = "barlow simclr byol vicreg multitask pnn lump replay der agem si cassle atd"
COMMANDS = [
    *(
        f"-c folder_seq -c {name} memory.capacity=8 {NARROW}"
        for name in ("mcc", "mcc_loo", "emp_ssl", "minred", "scale")
    ),
    *(f"-c folder_split -c {name} {NARROW}" for name in OFFLINE.split()),
    f"-c folder_split -c lump -c agem {NARROW}",
    "-c folder_split -c supervised -c gss memory.capacity=4",
    f"-c folder_split data.per_class=6 data.validation=0.2 {NARROW}",
    f"-c folder_split plugins=[mine.py] strategies.mine={{}} {NARROW}",
]
VIT = "model.backbone=timm/vit_tiny_patch16_224 model.args.patch_size=3 model.args.embed_dim=6 model.args.depth=1"
# The archives have these from format 3 on. The ViT pads its images, since its patch does not divide their side.
NETWORKS = {
    "padded": f"-c folder_split -c dino {VIT} views.groups.local.size=8 {NARROW}",
    "mish": f"-c folder_split model.activation=mish model.norm=group {NARROW}",
}
# From format 5 on, they have a run whose encoder ends with a map, and a panorama in each split.
MAPPED = f"-c folder_split -c byol model.whitening=true {NARROW}"
PANORAMAS = ("images/train/a/0.png", "images/test/a/0.png")
FINISHED = ("pnn", "data.per_class", "dino", "mish", "whitening")


def arguments(command):
    smallest = "smallest-vit.yaml" if VIT in command else "smallest.yaml"
    return ["train", "-c", "debug", *command.split(), "-c", smallest]


@contextlib.contextmanager
def scored_features():
    """Yield a list that gets the test images' features at each evaluation, from the network that is being trained."""
    found = []
    evaluate = Loop._evaluate

    def record(loop, network, *rest, **named):
        found.append(loop.trainer.encoding.embed(network, loop.samples.test).numpy())
        return evaluate(loop, network, *rest, **named)

    with patch.object(Loop, "_evaluate", record):
        yield found


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if member.name.endswith(("lock", ".html")) else member


def write_runs(words):
    write_classes(Path("images"))
    for seed, path in enumerate(PANORAMAS):
        write_image(Path(path), seed, 12, 1024)
    Path("smallest.yaml").write_text(SMALLEST)
    Path("smallest-vit.yaml").write_text(SMALLEST.replace("model: {stem: cifar, width: 1}", "").replace(" 8,", " 10,"))
    Path("mine.py").write_text(PLUGIN)
    expected = {}
    for command in [*COMMANDS, *NETWORKS.values(), MAPPED]:
        if words and not any(word in command for word in words):
            continue
        earlier = set(Path("runs").glob("*"))
        assert main([*arguments(command), "train.stop_after=3"]) == 0
        [stopped] = set(Path("runs").glob("*")) - earlier
        home = "finished" if any(word in command for word in FINISHED) else "unbroken"
        with scored_features() as features:
            assert main([*arguments(command), f"run_dir={home}/{stopped.name}"]) == 0
        if home == "finished":
            assert main(["export", f"{home}/{stopped.name}", "--out", f"exported/{stopped.name}", "--embeddings"]) == 0
            np.save(f"exported/{stopped.name}.npy", features[-1])
        lines = Path(home, stopped.name, "metrics.jsonl").read_text().splitlines()
        knn = json.loads(Path(home, stopped.name, "results.json").read_text())["knn"]
        expected[command] = {"run": stopped.name, "losses": [json.loads(line)["loss"] for line in lines], "knn": knn}
    assert main(["build", *arguments(COMMANDS[0])[1:], "data.loader=ffcv", "data.shards=shards-alone"]) == 0
    Path("expected.json").write_text(json.dumps(expected))
    for folder in Path().glob("*/*/checkpoints"):
        for older in sorted(folder.iterdir())[:-1]:
            older.unlink()
    for config in Path().glob("*/*/config.yaml"):
        config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    target = Path(__file__).absolute().with_name(f"{sys.argv[1]}.tar.xz")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), tarfile.open(target, "w:xz") as archive:
        write_runs(sys.argv[2:])
        for name in (
            "images",
            "smallest.yaml",
            "smallest-vit.yaml",
            "mine.py",
            "expected.json",
            "runs",
            "finished",
            "shards-alone",
            "exported",
        ):
            archive.add(name, filter=anonymous)
