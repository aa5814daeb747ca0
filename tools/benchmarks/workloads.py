"""The training steps that are measured."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.images import Dataset
from benchmarks.timing import GPU, TOY, sized
from ucl_dist.config import Config
from ucl_dist.experiments.loading import load_config

# By stored size. On a GPU, there are enough photographs that none arrives twice, and so out of the decoder's cache.
IMAGES = {32: 5000, 128: 3000, 224: 8000} if GPU else {32: 2000, 128: 2000, 224: 800}


@dataclass(frozen=True)
class Workload:
    name: str
    presets: tuple[str, ...]
    stored: int
    cpu_batch: int  # the paper's is too slow to repeat on a CPU
    gpu_steps: int  # in one round
    compiled: bool = False  # as a GPU does by default, over the preset's whole stream

    @property
    def steps(self) -> int:
        return sized(self.gpu_steps if GPU else 3, 1)

    def config(self, work: Path, *overrides: str) -> Config:
        keys = Dataset(self.stored, sized(IMAGES[self.stored], 200), test=4, classes=2).keys(work)
        keys += ["data.tasks=1", "eval.bank_per_class=2", "eval.test_per_class=2"]
        keys += [f"train.compile={str(GPU and self.compiled and not TOY).lower()}"]
        if TOY:
            return load_config([*self.presets, "debug"], [*keys, "stream.per_task=null", *overrides])
        if GPU:
            return load_config(self.presets, [*keys, *overrides])
        config = load_config(self.presets, [*keys, f"stream.batch={self.cpu_batch}", *overrides])
        # Filling the real memory would take too long. This one is full after two batches.
        memory = config.memory.model_copy(update={"capacity": min(config.memory.capacity, 2 * config.stream.batch)})
        return config.model_copy(update={"memory": memory})


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("mcc_32", ("cifar10_seq",), 32, cpu_batch=2, gpu_steps=15),
        Workload("mcc_128", ("core50_seq",), 128, cpu_batch=2, gpu_steps=9),
        Workload("mcc_224", ("imagenet100_seq",), 224, cpu_batch=2, gpu_steps=6, compiled=True),
        Workload("simsiam_32", ("cifar10_split",), 32, cpu_batch=32, gpu_steps=60),
        Workload("simsiam_224", ("imagenet100_split",), 224, cpu_batch=12, gpu_steps=15, compiled=True),
        Workload("small", ("cifar10_seq", "small"), 32, cpu_batch=100, gpu_steps=6),
    )
}
