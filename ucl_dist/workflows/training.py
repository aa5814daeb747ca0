"""A run from its config to its results: what `ucl-dist train` does on every rank."""

import logging
import os
import platform
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch

from ucl_dist.config import Config
from ucl_dist.data.shards.learned import hold, settle
from ucl_dist.data.shards.memory_pixels import write_memory_pixels
from ucl_dist.data.shards.reading import Reader
from ucl_dist.engine.cpu import keep_freed_memory
from ucl_dist.engine.ranks import Ranks
from ucl_dist.evaluation.records import Results, Training
from ucl_dist.experiments import lineage
from ucl_dist.experiments.identity import Identity, differences
from ucl_dist.experiments.lookup import Found, check_data, check_keys, find
from ucl_dist.experiments.record import FORMAT, Record, Start, with_subsets
from ucl_dist.experiments.runs import BusyError, Run
from ucl_dist.experiments.unsifted import unsifted_run
from ucl_dist.reporting.summary import show_results
from ucl_dist.runtime.signals import Signals
from ucl_dist.runtime.storage import replacing
from ucl_dist.workflows.assembly import Assembly
from ucl_dist.workflows.failures import failure_noted
from ucl_dist.workflows.loop import Loop, handle_missing_checkpoints
from ucl_dist.workflows.monitor import Monitor
from ucl_dist.workflows.provenance import provenance
from ucl_dist.workflows.run_page import write_page
from ucl_dist.workflows.scoring import Scoring
from ucl_dist.workflows.trackers import check_trackers

log = logging.getLogger(__name__)


def train(
    config: Config,
    signals: Signals | None = None,
    data_checked: bool = False,
    own_process: bool = False,
    on_found: Callable[[Run], None] = lambda _: None,
    shows: bool = True,
) -> Run:
    """Start the run, resume it, score it anew, or show its result.

    A sweep's runs share `signals`, so that one which comes too late to stop a run stops the next.
    A Slurm job's data has been checked on submission, so its GPUs do not wait for that at each start.
    Only in a process of our own, and never in a user's notebook, is the C library's allocator tuned.
    Without `shows`, there is no page and no table of scores.
    """
    check_trackers(config)
    ranks = Ranks(config.train)
    ranks.on_main(lambda: check_keys(config))
    assembly = Assembly(config, ranks, data_checked)
    if earlier := ranks.on_main(lambda: unsifted_run(config, assembly.prepared)):
        config = config.model_copy(update={"data": earlier.data_as_read(config.data)})
        assembly = Assembly(config, ranks)
    found = ranks.on_main(lambda: _find(assembly))
    if ranks.on_main(lambda: found.run.exists and found.run.keeps_panoramas != config.data.keep_panoramas):
        config = _with_other_panoramas(assembly)
        assembly = Assembly(config, ranks, data_checked)
    if found.note:
        log.info("%s", found.note)
    if found.precision != ranks.precision:
        log.warning("The run began in %s, and goes on in it, though that may be slow on this GPU.", found.precision)
        assembly.ranks = ranks = Ranks(config.train.model_copy(update={"precision": found.precision}))

    run = found.run
    ranks.on_main(lambda: assembly.fork and not run.exists and bool(assembly.fork.state()))  # before there is a folder
    ranks.on_main(lambda: on_found(run))
    with ExitStack() as stack:

        def claim() -> bool:
            """Return whether there is anything to do."""
            if not is_done(run, assembly):
                stack.enter_context(run.claimed())
                check_keys(config)  # whoever held the lock a moment ago may have written there
                check_data(config, assembly.prepared.manifest)
            return not is_done(run, assembly)

        def settle_if_idle() -> None:
            if os.access(run.path, os.W_OK) and not assembly.prepared.manifest.has_labelled_stream:
                with suppress(BusyError), run.claimed():
                    settle(assembly.prepared, run.path)

        if ranks.on_main(claim):
            work = Work.of(assembly, run)
            if ranks.on_main(lambda: run.finished):
                work.score_anew()
            elif not work.train(signals, own_process, shows):
                return run
            ranks.on_main(lambda: settle(assembly.prepared, run.path))
        else:
            ranks.on_main(settle_if_idle)
    if ranks.is_main and shows:
        show(run)
    return run


def _with_other_panoramas(assembly: Assembly) -> Config:
    """Return the config for a stored run that has the same training images, and reads panoramas the other way."""
    config = assembly.config
    keeps = not config.data.keep_panoramas
    if keeps or assembly.prepared.manifest.has_panoramas:
        log.info("This run began with data.keep_panoramas=%s, and keeps that.", str(keeps).lower())
    return config.model_copy(update={"data": config.data.model_copy(update={"keep_panoramas": keeps})})


def show(run: Run) -> None:
    """Show a finished run's scores, and name its page, which is written if it is missing."""
    show_results(run.results())
    if run.identity().lineage:
        log.info("This is a branch: it trained %s.", lineage.in_words(run.identity()))
    if run.page.exists():
        log.info("Report: %s", run.page)
    else:
        write_page(run)


def _find(assembly: Assembly) -> Found:
    config = assembly.config
    precisions = config.train.possible_precisions(gpu=assembly.ranks.device.type == "cuda")
    return find(config, assembly.identity, assembly.scoring, precisions)


def is_done(run: Run, assembly: Assembly) -> bool:
    if not run.finished or differences(run.results()["scoring"], with_subsets(assembly.scoring, run.record())):
        return False
    return not (run.identity().tasks is None and os.access(run.path, os.W_OK))


@dataclass(frozen=True)
class Work:
    """What is done to a run's folder, by a process that holds its lock."""

    assembly: Assembly
    run: Run
    record: Record
    identity: Identity

    @classmethod
    def of(cls, assembly: Assembly, run: Run) -> "Work":
        return cls(assembly, run, assembly.adopt(run), assembly.identity)

    def train(self, signals: Signals | None, own_process: bool, writes_page: bool = True) -> bool:
        """Return whether the run has come to its end."""
        assembly = self.assembly
        run = self.run
        with assembly.trainer() as trainer:
            if own_process and trainer.ranks.device.type == "cpu":
                keep_freed_memory(trainer.encoding.micro_batch is None)
            trainer.ranks.on_main(self._begin)
            log.info("%s", assembly.samples.describe())
            if self._keeps_pixels:
                log.info(
                    "So that it can go on, the run will keep up to %d of these images in %s, also when their files "
                    "are deleted. To keep none, train without a memory: -c finetune.",
                    assembly.config.memory.capacity,
                    run.memory_pixels.name,
                )
            loop = None

            def page_so_far() -> None:
                if writes_page:
                    write_page(run, loop.position.evaluations if loop else [])

            with failure_noted(run, trainer, page_so_far):
                monitor = Monitor(assembly.config, assembly.stream.iterations)
                loop = Loop(assembly, trainer, run, monitor.step, monitor.evaluation, signals)
                with monitor.watching(loop, self.identity):
                    ended = loop.train()
                if ended:
                    trainer.ranks.on_main(lambda: self._keep_pixels(trainer.memory.ids))
                    results = self._results(loop)
                    trainer.ranks.on_main(lambda: self._publish(results))
                else:
                    log.info("Saved at step %d. To go on, repeat without train.stop_after.", loop.position.steps)
                    trainer.ranks.on_main(page_so_far)
        assembly.ranks.all_max([0])  # so that all ranks have closed the shards, which may now be removed
        return ended

    def score_anew(self) -> None:
        """Give a finished run the results of this scoring. Only scores that it has never had take any work."""
        assembly = self.assembly
        run = self.run
        ranks = self.assembly.ranks
        earlier = ranks.on_main(run.results)
        results = ranks.on_main(lambda: run.results_under(assembly.scoring))
        if results is None:
            log.info("%s", assembly.samples.describe())
            with assembly.encoding() as encoding:
                scoring = Scoring(encoding, assembly.prepared, assembly.samples, run.store)
                evaluations = scoring.again(run, earlier["evaluations"], earlier["scoring"], assembly.scoring)
            history = scoring.history(assembly.scoring, evaluations)
            history["images"]["stream"] = earlier["images"]["stream"]
            results = cast(Results, {**{k: v for k, v in earlier.items() if k in Training.__annotations__}, **history})
        ranks.on_main(lambda: self._record(start=None))
        ranks.on_main(self._keep_pixels_if_missing)
        ranks.on_main(lambda: self._publish(results))

    @property
    def _keeps_pixels(self) -> bool:
        return self.assembly.config.memory.policy != "none" and not self.assembly.samples.labelled

    def _keep_pixels(self, ids: np.ndarray) -> None:
        if self._keeps_pixels:
            distinct = np.unique(ids).tolist()
            write_memory_pixels(
                self.run.memory_pixels, zip(distinct, Reader(self.assembly.prepared).images(distinct), strict=True)
            )
        else:  # a branch has its parent's
            self.run.memory_pixels.unlink(missing_ok=True)

    def _keep_pixels_if_missing(self) -> None:
        """Write the memory's pixels for a run from before they were kept."""
        if self._keeps_pixels and not self.run.memory_pixels.exists() and not self.assembly.prepared.past:
            stored = self.run.checkpoints.newest()
            if stored:
                ids = stored[0]["memory/ids"].numpy()
                self._keep_pixels(ids[self.assembly.prepared.at_hand(ids)])

    def _record(self, start: Start | None) -> None:
        self.assembly.prepared.manifest.save(self.run.data)
        self.run.begin(self.record, self.assembly.config, self.identity, start)
        if self.assembly.inherited is not None:
            with replacing(self.run.inherited) as partial, partial.open("wb") as file:
                np.save(file, self.assembly.inherited)

    def _begin(self) -> None:
        config = self.assembly.config
        ranks = self.assembly.ranks
        loader = self.assembly.prepared.loader
        fork = None if self.run.checkpoints.next_serial else self.assembly.fork
        if not fork:
            handle_missing_checkpoints(self.run)
        self.run.page.unlink(missing_ok=True)  # it tells how the last start ended
        device = torch.cuda.get_device_name() if ranks.device.type == "cuda" else f"{platform.machine()} CPU"
        start = provenance(device, ranks.size, loader, config.data.source.name)
        self._record(start)
        hold(self.assembly.prepared, self.run.home.path)
        if fork:
            fork.hand_over(self.run)
        log.info("Run: %s\n%d x %s, %s, loader %s.", self.run.path, ranks.size, device, ranks.precision, loader)

    def _results(self, loop: Loop) -> Results:
        config = loop.config
        position = loop.position
        samples = loop.samples
        history = loop.scoring.history(self.assembly.scoring, position.evaluations)
        history["images"]["stream"] = loop.stream.sizes
        return {
            "format": FORMAT,
            "steps": position.steps,
            "crops": position.crops,
            "backward_crops": position.backward_crops,
            "seconds": round(position.seconds, 1),
            "world_size": loop.ranks.size,
            "loader": self.assembly.prepared.loader,
            "precision": loop.ranks.precision,
            "idle": position.idle,
            "verdicts": list(position.verdicts),
            "class_list": config.data.classes is not None,
            "labelled": samples.labelled,
            "task_classes": samples.task_classes,
            **history,
        }

    def _publish(self, results: Results) -> None:
        self.run.page.unlink(missing_ok=True)
        self.run.write_results(results)
