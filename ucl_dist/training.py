"""A run from its config to its results: what `ucl-dist train` does on every rank."""

import logging
import platform
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from ucl_dist.assembly import Assembly
from ucl_dist.config import Config
from ucl_dist.data.build import Prepared
from ucl_dist.engine.footprint import out_of_memory
from ucl_dist.engine.loop import Loop
from ucl_dist.engine.ranks import Ranks
from ucl_dist.engine.signals import InterruptedRunError, Signals
from ucl_dist.engine.trainer import Trainer
from ucl_dist.errors import RunError, UserError
from ucl_dist.evaluation.protocols import has_columns, knn_results
from ucl_dist.locks import locked
from ucl_dist.reporting.console import printable
from ucl_dist.reporting.monitor import Monitor
from ucl_dist.reporting.provenance import provenance
from ucl_dist.reporting.summary import headline, show_results
from ucl_dist.reporting.trackers import check_trackers
from ucl_dist.runs import FORMAT, Identity, Run, identify
from ucl_dist.storage import write_json

log = logging.getLogger(__name__)


def train(config: Config, signals: Signals | None = None, data_checked: bool = False) -> Run:
    """Start the run, resume it, or show its result if it has finished.

    A sweep's runs share `signals`, so that one which comes too late to stop a run stops the next.
    A Slurm job's data has been checked on submission, so its GPUs do not wait for that at each start.
    """
    check_trackers(config)
    ranks = Ranks(config.train)
    assembly = Assembly(config, ranks, data_checked)
    prepared, samples, stream = assembly.prepared, assembly.samples, assembly.stream
    identity = identify(config, prepared.manifest, prepared.loader, ranks.precision)
    run = Run.of(config, identity)
    with ExitStack() as stack:

        def claim() -> bool:
            run.check(identity)
            if not run.finished:
                stack.enter_context(locked(run.lock, refusal=f"Another process is running {run.path}."))
                run.check(identity)  # one that held the lock a moment ago may have written there
            return run.finished

        if not ranks.once(claim):
            trainer = stack.enter_context(assembly.trainer())
            ranks.once(lambda: _begin(run, config, identity, ranks, prepared.loader))
            log.info("%s", samples.describe())
            with _failure_noted(run, trainer):
                monitor = Monitor(config, stream.ticks)
                loop = Loop(trainer, stream, samples, run, monitor.step, monitor.evaluation, signals)
                with monitor.watching(loop, identity):
                    ended = loop.train()
                if not ended:
                    log.info("Saved at step %d. To go on, repeat without train.stop_after.", loop.position.steps)
                    return run
                ranks.once(lambda: _finish(loop, prepared))
    if ranks.is_main:
        show_results(run.results())
        log.info("Report: %s", run.path / "report.html")
    return run


def _begin(run: Run, config: Config, identity: Identity, ranks: Ranks, loader: str) -> None:
    device = torch.cuda.get_device_name() if ranks.device.type == "cuda" else f"{platform.machine()} CPU"
    run.begin(config, identity, provenance(device, ranks.size, loader, config.data.source.name))
    log.info("Run: %s\n%d x %s, %s, loader %s.", run.path, ranks.size, device, ranks.precision, loader)


def _finish(loop: Loop, prepared: Prepared) -> None:
    from ucl_dist.reporting.page import write_report

    config, position, samples = loop.config, loop.position, loop.samples
    knn = knn_results(position.evaluations, config, samples, has_columns(loop.trainer.learner.backbone))
    results = {
        "format": FORMAT,
        "steps": position.steps,
        "crops": position.crops,
        "seconds": round(position.seconds, 1),
        "world_size": loop.ranks.size,
        "loader": prepared.loader,
        "precision": loop.ranks.precision,
        "split": "validation" if config.data.validation else "test",
        "headline": headline(config.eval.headline, knn),
        "knn": knn,
        "images": {"stream": loop.stream.sizes, "bank": len(samples.bank), "test": len(samples.test)},
        "classes": samples.classes,
        "class_list": config.data.classes is not None,
        "labelled": samples.labelled,
        "task_classes": samples.task_classes,
        "evaluations": position.evaluations,
    }
    write_report(loop.run, results)
    write_json(loop.run.path / "results.json", results)  # last, since it marks the run as finished


def _explained(message: str, trainer: Trainer) -> RunError | None:
    """For errors that PyTorch gives no type of their own."""
    if "Timed out waiting" in message:
        minutes = trainer.learner.config.train.timeout_minutes
        return RunError(
            f"Rank {trainer.ranks.rank} waited train.timeout_minutes={minutes:g} for a rank that does not answer.\n"
            "Repeat the command to go on from the last checkpoint."
        )
    operator, found, _ = message.partition(" does not have a deterministic implementation")
    if found:
        return UserError(
            f"train.deterministic=true, and PyTorch has no repeatable form of {operator}, which this run uses."
        )
    return None


@contextmanager
def _failure_noted(run: Run, trainer: Trainer) -> Iterator[None]:
    """Leave the first rank's error in the run's folder. Other ranks then fail only because it has gone."""
    try:
        try:
            yield
        except torch.OutOfMemoryError as error:
            traceback.clear_frames(error.__traceback__)  # they hold the step's activations
            raise out_of_memory(trainer.rows, trainer.encoding.micro_batch) from error
        except RuntimeError as error:
            if explained := _explained(str(error), trainer):
                raise explained from error
            raise
    except InterruptedRunError:
        raise
    except Exception as error:
        text = str(error) if isinstance(error, RunError) else traceback.format_exc()
        with suppress(OSError), (run.path / "error.txt").open("x") as file:
            file.write(printable(f"Rank {trainer.ranks.rank} on {platform.node()}:\n{text}\n"))
        raise
