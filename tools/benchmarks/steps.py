"""Whole training steps: ours from the stream, the model's own limit, and the peer."""

import gc
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.footprints import peak_gib
from benchmarks.images import files_of
from benchmarks.looping import looping
from benchmarks.peer import peers
from benchmarks.timing import GPU, TOY, in_turns, seconds
from benchmarks.workloads import Workload
from ucl_dist.config import Config
from ucl_dist.engine.encoding import collector
from ucl_dist.engine.footprint import DoesNotFitError
from ucl_dist.engine.step import Step
from ucl_dist.experiments.identity import experiment
from ucl_dist.workflows.loop import Loop
from ucl_dist.workflows.planning import speeds


def warm_up(loop: Loop) -> None:
    """Past the first batch, which has nothing to replay, and until the memory is full."""
    seconds(loop.advance, (12 if GPU and not TOY else 2) * loop.config.stream.repeats)


def _bare_step(loop: Loop) -> Callable[[], None]:
    """The limit: the last step again and again, with its crops made once, and with no memory and no log."""
    trainer = loop.trainer
    ranks = loop.ranks
    learner = loop.trainer.learner
    step = Step(trainer, loop.stream.at(loop.position.iterations - 1))
    for hook in learner.hooks:
        hook.plan(step)
    batch = step.batch([step.crops["main"]])
    groups = batch.pixels[0].split(batch.layout.passes[0].local)

    collect = collector(batch.layout, ranks)

    def plain_forward() -> None:
        with ranks.autocast():
            rows = collect(torch.cat([learner.backbone(group) for group in groups]))
            step.features = {"main": rows.unflatten(0, batch.shapes[0])}
            step.embeddings = learner.objective.projector(step.features["main"]).to(ranks.dtype)

    def bare() -> None:
        with trainer.encoding.graphs.serving(True):
            if GPU:  # with our compiled and captured graphs, so that Python holds the limit back no more than us
                step.forward(track=True, call=trainer.compiled)
            else:
                plain_forward()
            with torch.autograd.set_multithreading_enabled(False):
                torch.stack([*learner.objective.loss(step).values()]).sum().backward()
            trainer.optimiser.step(step.lr)

    return bare


def _peers(config: Config, workload: Workload, work: Path, crops: int) -> dict[str, Callable[[], float]]:
    if not importlib.util.find_spec("lightly"):
        return {}
    images = crops // config.views.count
    # In fp32 the paper's step at 224 px fits no GPU, so the peer takes half of it.
    images //= 2 if GPU and crops * config.data.size**2 > 10**8 else 1
    return peers(config, files_of(work, workload.stored), images, max(min(3, workload.steps), workload.steps // 3))


def _in_one_race(config: Config, workload: Workload, work: Path) -> dict[str, Any]:
    """Ours and the limit. On a CPU the peers take their turns too, for which a GPU has no room."""
    with looping(config) as (loop, lines):

        def speed() -> float:
            before = loop.position.crops
            lap = seconds(loop.advance, workload.steps)
            return (loop.position.crops - before) / (lap * workload.steps)  # an epoch's last batch is short

        warm_up(loop)
        if GPU:
            torch.cuda.reset_peak_memory_stats()  # it holds what cuDNN took to choose its kernels
            seconds(loop.advance, config.stream.repeats)
        peak = torch.cuda.max_memory_allocated() / 2**30 if GPU else peak_gib()
        result = {"crops": lines[-1]["crops"], "peak_gib": peak}
        result["workload"] = speeds.workload(experiment(config), loop.ranks.precision)  # for `ucl-dist plan`
        micro_batch = loop.trainer.encoding.micro_batch
        if micro_batch:  # the limit and the peer would not fit
            return {**result, **in_turns({"ours": speed}), "micro_batch": micro_batch}
        bare = _bare_step(loop)
        bare()
        contenders = {"ours": speed, "limit": lambda: result["crops"] / seconds(bare, workload.steps)}
        return {
            **result,
            **in_turns({**contenders, **({} if GPU else _peers(config, workload, work, result["crops"]))}),
        }


def measure(workload: Workload, work: Path) -> dict[str, Any]:
    """Crops a second, and peak memory in GiB. What does not fit the device is left out, with the reason."""
    config = workload.config(work)
    result: dict[str, Any] = {}
    try:
        result.update(_in_one_race(config, workload, work))
        release()
        if GPU and "limit" in result:
            result.update(in_turns(_peers(config, workload, work, result["crops"]), rounds=1))
    except (torch.OutOfMemoryError, DoesNotFitError) as error:
        result["left_out"] = str(error).partition("\n")[0]
    return result


def release() -> None:
    gc.collect()
    torch.compiler.reset()
    if GPU:
        torch.cuda.empty_cache()
