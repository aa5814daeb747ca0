"""`ucl-dist continue`: a finished run goes on with the tasks that have arrived since."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from ucl_dist.config import Config
from ucl_dist.config.schema import OPERATIONAL
from ucl_dist.engine.ranks import Ranks
from ucl_dist.experiments.identity import CODE, TASKS, differences, experiment, in_words, tasks_in_words
from ucl_dist.experiments.loading import checked
from ucl_dist.experiments.registry import TABLES, Registry
from ucl_dist.experiments.runs import Run
from ucl_dist.experiments.staging import Stage
from ucl_dist.runtime.errors import UserError, listing
from ucl_dist.runtime.signals import Signals
from ucl_dist.workflows.assembly import Assembly
from ucl_dist.workflows.stored_run import needs_plugin
from ucl_dist.workflows.trackers import check_trackers
from ucl_dist.workflows.training import Work, is_done, show

log = logging.getLogger(__name__)

MAY_CHANGE = (
    *sorted(OPERATIONAL - {"run_dir", "runs_dir", "plugins", "model.weights"}),
    "eval.",
    "data.tasks",
    "data.skip_unreadable",
)


def continue_run(
    path: Path,
    overrides: Sequence[str] = (),
    plugins: Sequence[Path] = (),
    signals: Signals | None = None,
    own_process: bool = False,
) -> Run:
    """All work is done on a stage beside the run, which takes its place only when it is whole."""
    run = Run(path.absolute())
    stage = Stage(run)
    config = config_to_continue(run, overrides, plugins)
    check_trackers(config)
    ranks = Ranks(config.train)
    with ExitStack() as stack:

        def claim() -> None:
            stack.enter_context(run.claimed())
            stage.commit()  # if the last one was killed in the midst of that

        ranks.on_main(claim)
        past = ranks.on_main(lambda: run.past(may_grow=True))
        config = config.model_copy(update={"data": past.before(config.data) if past else config.data})
        assembly = Assembly(config, ranks, goes_on=True)
        record = assembly.adopt(run)
        known = ranks.on_main(lambda: _known_tasks(run, assembly))
        names = assembly.samples.task_names or [str(task) for task in range(len(assembly.samples.train))]
        if known == len(names):
            log.info("There is no new task in %s.", config.data.source)
            if not ranks.on_main(lambda: is_done(run, assembly)):
                Work.of(assembly, run).score_anew()
        else:
            log.info("Going on with %s, after %d tasks.", listing(names[known:]), known)
            assembly.pauses = [*record.get("pauses", []), known]
            ranks.on_main(lambda: stage.open(assembly.identity, assembly.pauses, assembly.is_as_if_unbroken))
            if not Work.of(assembly, stage.run).train(signals, own_process):
                return run
            ranks.on_main(stage.commit)
    if ranks.is_main:
        show(run)
    return run


def config_to_continue(run: Run, overrides: Sequence[str], plugins: Sequence[Path]) -> Config:
    """Refuses a run that cannot go on, as far as that shows without its data."""
    record = run.record()
    if not run.finished:
        raise UserError(f"{run.path} has not finished. First: ucl-dist train -c {run.path / 'config.yaml'}")
    if record["plugins"] and not plugins:
        raise needs_plugin(run, "This run has plug-ins.")
    own = {
        "plugins": [str(path) for path in plugins],
        "run_dir": str(run.path),
        "data.loader": record["starts"][-1]["loader"],  # the other one might give other pixels
        "train.precision": record["identity"]["train.precision"],
    }
    config = checked(run.stored_stack(own, overrides, MAY_CHANGE).tree)
    changes = differences(run.identity_as_today(config), experiment(config), shared_keys_only=True)
    changes = {key: pair for key, pair in changes.items() if key != "data.tasks"}
    if changes:
        remedy = f"To start a new run from its encoder, set model.weights={run.path}."
        cause = "its code has changed" if any(key.startswith(CODE) for key in changes) else "it would be another run"
        raise UserError("\n".join([f"{run.path} cannot go on, since {cause}:", *in_words(changes), remedy]))
    if config.data.labelled is None and run.config_tree()["data"].get("labelled"):
        raise UserError(f"{run.path} cannot lose its labels: its results rest on them. Name their new place.")
    reason = _looks_ahead(config)
    if reason:
        raise UserError(
            f"{run.path} cannot go on, since it needs its whole stream in advance: {reason}.\n"
            f"Train on the longer stream anew, or start a new run from its encoder with model.weights={run.path}."
        )
    return config


def _looks_ahead(config: Config) -> str | None:
    optimizer = config.optimizer
    if config.joint:
        return "it shuffles all tasks together"
    if config.stream.order == "blurred":
        return "a blurred task mixes with the next"
    if config.stream.mode == "online" and (optimizer.schedule != "constant" or optimizer.warmup):
        return "online, the rate's schedule spans all tasks"
    registry = Registry(config.plugins)
    for title, name in registry.in_use(config):
        reason = None if title == "BACKBONES" else registry.find(title, name).looks_ahead(config)
        if reason:
            return f"the {TABLES[title][1]} {name} {reason}"
    return None


def _known_tasks(run: Run, assembly: Assembly) -> int:
    """How many of the stream's tasks the run has trained on. They must be its first."""
    old = run.identity()[TASKS]
    new = assembly.identity[TASKS]
    if old is None:
        raise UserError(f"{run.path} is of an earlier release. Repeat its command once, on the data that it had.")
    if new[: len(old)] != old and not run.results()["labelled"]:
        missing = run.memory_pixels if run.data.exists() else run.data
        raise UserError(f"{missing} is missing, so this run needs the images of its earlier tasks to go on.")
    if new[: len(old)] != old:
        raise UserError(
            f"{assembly.config.data.source} does not begin with the tasks that {run.path} had: "
            f"{'; '.join(tasks_in_words(old, new))}.\n"
            "This run needs its earlier images, with any new classes named to come after them, and a higher data.tasks "
            "if that was set.\nOnly tasks without labels, scored on data.labelled, may be deleted."
        )
    return len(old)
