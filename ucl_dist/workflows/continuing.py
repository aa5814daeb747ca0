"""`ucl-dist continue`: a finished run goes on with the tasks that have arrived since, from its end or from earlier."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ucl_dist.config import Config
from ucl_dist.data.shards.learned import settle
from ucl_dist.engine.ranks import Ranks
from ucl_dist.experiments import outcomes
from ucl_dist.experiments.history import Fork, Stage
from ucl_dist.experiments.identity import CODE, differences, experiment, in_words, tasks_in_words
from ucl_dist.experiments.loading import Resolved, accept, resolve_from
from ucl_dist.experiments.outcomes import Outcome
from ucl_dist.experiments.registry import TABLES, Registry
from ucl_dist.experiments.runs import Run
from ucl_dist.runtime.errors import UserError, listing
from ucl_dist.runtime.signals import Signals
from ucl_dist.workflows.assembly import Assembly
from ucl_dist.workflows.encoder import load_from_run
from ucl_dist.workflows.index_maps import keep_ways_back
from ucl_dist.workflows.trackers import check_trackers
from ucl_dist.workflows.training import Work, is_done, show

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Continuation:
    """The options of `ucl-dist continue`."""

    overrides: Sequence[str] = ()
    plugins: Sequence[Path] = ()
    presets: Sequence[str] = ()
    after: str | int | None = None  # the last task to keep, if not the run's last

    def fork(self, run: Run) -> Fork:
        fork = Fork.at(run, "last" if self.after is None else self.after)
        if fork.is_inside_a_batch:
            raise UserError(
                f"{run.path} cannot be undone to there: a batch of its online stream spanned the end of that task.\n"
                f"Name another task, or branch along the same stream: ucl-dist train --from RUN --task {fork.tasks - 1}"
            )
        return fork

    def resolved(self, run: Run) -> Resolved:
        record = run.record()
        if not run.finished:
            raise UserError(f"{run.path} has not finished. First: ucl-dist train -c {run.path / 'config.yaml'}")
        own = {
            "run_dir": str(run.path),
            "data.loader": record["starts"][-1]["loader"],  # the other one might give other pixels
            "train.precision": record["identity"].precision,
        }
        return resolve_from(run, self.presets, self.overrides, own, self.plugins)

    def config(self, run: Run) -> Config:
        """Refuse a run that cannot go on, as far as that shows without its data."""
        resolved = self.resolved(run)
        accept([resolved])
        config = resolved.config
        if config.run_dir != run.path:
            raise UserError("A run goes on in its own folder. For a branch in another: ucl-dist train --from RUN.")
        changes = differences(run.identity_as_today(config), experiment(config), shared_keys_only=True)
        edited = {key: pair for key, pair in changes.items() if key.startswith(CODE) and None not in pair}
        if edited and self.after is None:
            remedy = "To go on with the new code, and record that, add: --from last"
            raise UserError(
                "\n".join([f"{run.path} cannot go on, since its code has changed:", *in_words(edited), remedy])
            )
        if config.data.labelled is None and run.config_tree()["data"].get("labelled"):
            raise UserError(f"{run.path} cannot lose its labels: its results rest on them. Name their new place.")
        reason = _looks_ahead(config)
        if reason:
            raise UserError(
                f"{run.path} cannot go on, since it needs its whole stream in advance: {reason}.\n"
                f"Train on the longer stream anew, or start a new run from its encoder with model.weights={run.path}."
            )
        self.fork(run).check(config)
        return config


def continue_run(path: Path, asked: Continuation, signals: Signals | None = None, own_process: bool = False) -> Outcome:
    """All work is done on a stage beside the run, which takes its place only when it is whole."""
    run = Run(path.absolute())
    ranks = Ranks(asked.resolved(run).config.train)
    with ExitStack() as stack:

        def claim() -> None:
            stack.enter_context(run.claimed())
            Stage.of(run).commit()  # if the last one was killed in the midst of that

        ranks.on_main(claim)
        outcome = _go_on(run, asked, ranks, signals, own_process)
        ranks.on_main(lambda: outcomes.note(run, outcome))
    if ranks.is_main and outcome.kind != outcomes.STOPPED:
        show(run)
        log.info("%s: %s", outcome.kind.capitalize(), outcome.reason)
    return outcome


def _go_on(run: Run, asked: Continuation, ranks: Ranks, signals: Signals | None, own_process: bool) -> Outcome:
    config = asked.config(run)
    check_trackers(config)
    fork = asked.fork(run)
    past = ranks.on_main(lambda: run.past(may_grow=True))
    config = config.model_copy(update={"data": past.until(fork.tasks).before(config.data) if past else config.data})
    assembly = Assembly(config, ranks, fork=fork, goes_on=True)
    assembly.adopt(run)
    ranks.on_main(lambda: _check_earlier_tasks(fork, assembly))
    names = assembly.samples.task_names or [str(task) for task in range(len(assembly.samples.train))]
    undone = [task["name"] for task in ranks.on_main(run.results)["tasks"][fork.tasks :]]
    new = names[fork.tasks :]
    if undone:
        log.info("Undoing %s.", listing(undone))
    if new:
        log.info("Going on with %s, after %d tasks.", listing(new), fork.tasks)
    if not new and not undone:
        outcome = _stay(run, assembly)
    else:
        assembly.pauses = [*(task for task in assembly.pauses if task < fork.tasks), *[fork.tasks] * bool(new)]
        stage = Stage.of(run, fork.tasks)
        ranks.on_main(lambda: stage.open(assembly.identity, assembly.pauses, assembly.is_as_if_unbroken))
        if undone and ranks.on_main(run.results)["verdicts"]:
            ranks.on_main(
                lambda: keep_ways_back(
                    run, stage, fork.tasks, lambda name: load_from_run(run, name, config.plugins).checksum
                )
            )
        if not Work.of(assembly, stage).train(signals, own_process):
            return Outcome(outcomes.STOPPED, "It has reached train.stop_after.")
        ranks.on_main(stage.commit)
        ranks.on_main(lambda: run.checkpoints.prune(config.history.keep_gib))
        outcome = outcomes.of_tasks(ranks.on_main(run.results), len(new))
    ranks.on_main(lambda: settle(assembly.prepared, run.path))
    return outcome


def _stay(run: Run, assembly: Assembly) -> Outcome:
    """With no task to learn or to undo, only the scoring can change."""
    config = assembly.config
    changes = differences(run.identity_as_today(config), experiment(config), shared_keys_only=True)
    if changes.keys() - {"data.tasks"}:
        log.warning("With no new task, the run keeps its keys. Repeat these when there is one, or add --from TASK.")
    elif not assembly.ranks.on_main(lambda: is_done(run, assembly)):
        Work.of(assembly, run).score_anew()
    junk = [arrival.describe() for arrival in assembly.prepared.arrivals if arrival.is_rejected]
    if junk:
        return Outcome(outcomes.REJECTED, " ".join(junk))
    return Outcome(outcomes.NOTHING_NEW, f"There is no new task in {config.data.source}.")


def _looks_ahead(config: Config) -> str | None:
    optimizer = config.optimizer
    has_schedule = optimizer.schedule != "constant" or optimizer.warmup
    if config.joint:
        return "it shuffles all tasks together"
    if config.stream.order == "blurred":
        return "a blurred task mixes with the next"
    if config.stream.mode == "online" and has_schedule and not config.update.enabled:
        return "online, the rate's schedule spans all tasks"
    registry = Registry(config.plugins)
    for title, name in registry.in_use(config):
        reason = None if title == "BACKBONES" else registry.find(title, name).looks_ahead(config)
        if reason:
            return f"the {TABLES[title][1]} {name} {reason}"
    return None


def _check_earlier_tasks(fork: Fork, assembly: Assembly) -> None:
    """The tasks that the run keeps must be the stream's first."""
    run = fork.run
    old = run.identity().tasks
    new = assembly.identity.tasks or []
    if old is None:
        raise UserError(f"{run.path} is of an earlier release. Repeat its command once, on the data that it had.")
    if new[: fork.tasks] == old[: fork.tasks]:
        return
    if not run.results()["labelled"]:
        raise UserError(f"{run.data} is missing, so this run needs the images of its earlier tasks to go on.")
    raise UserError(
        f"{assembly.config.data.source} does not begin with the tasks that {run.path} had: "
        f"{'; '.join(tasks_in_words(old, new))}.\n"
        "This run needs its earlier images, with any new classes named to come after them, and a higher data.tasks "
        "if that was set.\nOnly tasks without labels, scored on data.labelled, may be deleted."
    )
