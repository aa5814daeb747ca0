"""Start-up time and memory. Each measurement has a process of its own."""

from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import torch

from benchmarks.images import Dataset
from benchmarks.looping import looping
from benchmarks.processes import command_seconds
from benchmarks.timing import in_turns, sized
from benchmarks.workloads import WORKLOADS
from ucl_dist.config.schema import Train
from ucl_dist.engine.ranks import Ranks
from ucl_dist.evaluation import knn, logistic
from ucl_dist.experiments.loading import load_config
from ucl_dist.policies.similarity import most_redundant

BANK = sized(1_281_167, 1000)  # ImageNet's training images


def peak_gib() -> float:
    """Of this process alone: `ru_maxrss` would count the parent's."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 2**20


def start_up() -> dict[str, float]:
    mistake = partial(command_seconds, "ucl_dist", "train", "-c", "cifar10_seq", status=2)
    commands = {
        "help": partial(command_seconds, "ucl_dist", "--help"),
        "config_error": partial(mistake, "stream.bacth=1"),
        "method_option_error": partial(mistake, "objective.wieght=1"),
    }
    return in_turns({**commands}, rounds=sized(3, 1))


def large_eviction_gib() -> float:
    """What taking 100 items from 65,636 adds. Their similarity matrix would be 16 GiB."""
    features = knn.unit_(torch.randn(sized(65_636, 300), 128))
    before = peak_gib()
    most_redundant(features, 100)
    return peak_gib() - before


def large_bank_gib() -> float:
    """What 1,024 queries add to a bank of 1.28 million x 512."""
    ranks = Ranks(Train(device="cpu"))
    bank = knn.Bank(torch.randn(BANK, 512), np.arange(BANK))
    before = peak_gib()
    knn.predict(
        knn.unit_(torch.randn(1024, 512)),
        knn.Bank(knn.unit_(bank.features), bank.ids),
        bank.ids % 1000,
        50,
        0.07,
        ranks,
    )
    return peak_gib() - before


def large_probe() -> dict[str, float]:
    """What the linear probe adds to a bank of 1.28 million x 2,048 in 100 classes, in its first three steps."""
    ranks = Ranks(Train(device="cpu"))
    width = sized(2048, 16)
    bank = knn.Bank(torch.rand(BANK, width), np.arange(BANK))
    before = peak_gib()
    with patch.object(logistic, "ITERATIONS", 3):
        logistic.predict(torch.rand(1024, width), bank, bank.ids % 100, ranks)
    return {"added_gib": peak_gib() - before}


def over_fifty_tasks(work: Path) -> dict[str, float]:
    """Growth from the 10th task to the 50th."""
    tasks = sized(50, 5)
    keys = [*Dataset(32, 16 * tasks, 4 * tasks, tasks).keys(work), "train.device=cpu", "data.workers=2"]
    config = load_config(["folder_split", "lump", "cassle", "debug"], keys)
    process = psutil.Process()
    usage = []

    def note(_: object) -> None:
        usage.append((process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()))

    with looping(config, on_score=note) as (loop, _):
        loop.train()
    return dict(zip(("mib", "threads", "files"), np.subtract(usage[tasks], usage[tasks // 5]).tolist(), strict=True))


def paper_step(work: Path) -> dict[str, float]:
    """One step of Seq-ImageNet-100 on the CPU: 4,000 crops at 224 px, in groups of 2 views."""
    keys = ["stream.batch=200", "model.bn_views=2", "train.micro_batch=400", "train.device=cpu", "train.compile=false"]
    with looping(WORKLOADS["mcc_224"].config(work, *keys)) as (loop, lines):
        loop.advance()
    return {"crops": lines[0]["crops"], "seconds": lines[0]["seconds"], "peak_gib": peak_gib()}
