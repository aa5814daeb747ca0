"""Going on from the end of a task. To branch, to continue and to undo are this one operation.

A branch goes on in a folder of its own. A run that continues goes on in a stage, which takes the run's place when it
has finished, so that a failure leaves the run as it was.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ucl_dist.config import Config
from ucl_dist.config.data import Data
from ucl_dist.data.shards.manifest import Manifest
from ucl_dist.data.shards.seen import SEEN
from ucl_dist.experiments import migrations
from ucl_dist.experiments.identity import (
    ENCODING,
    PAUSES,
    Identity,
    differences,
    experiment,
    identify,
    in_words,
    tasks_in_words,
)
from ucl_dist.experiments.lineage import fixed_changes, keys_at, with_lineage
from ucl_dist.experiments.record import Origin, Record, with_marks
from ucl_dist.experiments.runs import STAGE, START, Run, encoder_of
from ucl_dist.runtime.errors import UserError, listing
from ucl_dist.runtime.storage import replacing, write_json, writing

if TYPE_CHECKING:
    from torch import Tensor

CLEARED = ".cleared"  # in a stage: the run's undone files have gone, and the stage's may have begun to move in


@dataclass(frozen=True)
class Fork:
    """The end of one of a run's tasks."""

    run: Run
    tasks: int  # that are done there

    @classmethod
    def at(cls, run: Run, task: str | int) -> "Fork":
        name = run.encoder_name(task)
        if name == START:
            raise UserError("A run goes on from the end of a task. To begin again, train a new run.")
        return cls(run, int(name.removeprefix("task-")) + 1)

    @classmethod
    def of(cls, config: Config) -> "Fork | None":
        """Return the place from which a config branches, if it does."""
        spec = config.history
        if (spec.run is None) != (spec.task is None):
            raise UserError("A branch needs both a run and a task: --from RUN --task N.")
        return cls.at(Run(spec.run), spec.task) if spec.run and spec.task else None

    def check(self, config: Config) -> None:
        """Refuse keys with which the tasks so far would have been other tasks, or the network another."""
        parent = self.run.identity_as_today(config)
        fixed = fixed_changes(parent, experiment(config))
        if fixed:
            remedy = f"To start a new run from its encoder, set model.weights={self.run.path}."
            raise UserError(
                "\n".join([f"These cannot change after a task of {self.run.path}:", *in_words(fixed), remedy])
            )
        if config.joint or parent.is_joint:
            raise UserError("Joint training shuffles all tasks together, so it has no task's end to go on from.")

    @property
    def is_inside_a_batch(self) -> bool:
        """Return whether the last batch before it reached into the next task, as it may in an online stream."""
        record = self.run.record()
        then = keys_at(record["identity"], self.tasks - 1)
        sizes = self.run.results()["images"]["stream"]
        if (
            then["stream.mode"] != "online"
            or then.get("update.enabled")
            or self.tasks in (*record["pauses"], len(sizes))
        ):
            return False
        first = max((task for task in record["pauses"] if task < self.tasks), default=0)
        return sum(sizes[first : self.tasks]) % then["stream.batch"] != 0

    def state(self) -> tuple[dict[str, "Tensor"], dict[str, Any], Identity]:
        """Return the trainer's tensors there, the loop's position, and the keys that they belong to."""
        saved = self.run.checkpoints
        record = self.run.record()
        stored = saved.after(self.tasks) if self.tasks in saved.task_ends else saved.newest()
        if stored is None:
            raise UserError(f"{self.run.path} cannot go on: its checkpoints are missing.")
        position = migrations.position(stored[1], record)
        ends = [one["step"] for one in position["evaluations"] if one["row"] is not None]
        if len(ends) != self.tasks or ends[-1] != position["steps"]:
            kept = listing([tasks - 1 for tasks in sorted(saved.task_ends) if tasks], 20) or "only its last"
            raise UserError(
                f"{self.run.path} has not kept its state after task {self.tasks - 1}. It has these tasks': {kept}.\n"
                "A run keeps as many as fit in history.keep_gib."
            )
        keys = stored[1].get("keys")  # at a branch's own fork, the state is already that of the branch's methods
        return stored[0], position, Identity(keys) if keys else keys_at(record["identity"], self.tasks - 1)

    def inherit(self, record: Record) -> Record:
        """Give a new branch's record what decides the images and the batches of the run that it branches from."""
        parent = self.run.record()
        origin: Origin = {"run": parent["id"], "tasks": self.tasks, "serial": 0}
        record["pauses"] = parent["pauses"]
        record["is_as_if_unbroken"] = parent["is_as_if_unbroken"]
        record["keeps_copies"] = parent["keeps_copies"]
        record["subsets"] = parent["subsets"]
        record["uncorrected"] = parent["uncorrected"]
        return {**record, "origin": origin}

    def hand_over(self, target: Run) -> None:
        """Copy the log and the encoders so far, so that a branch is whole without its parent."""
        _copy(self.run.log, target.log)
        for name in (SEEN, self.run.memory_pixels.name):
            _copy(self.run.path / name, target.home.path / name)
        for name in (START, *map(encoder_of, range(self.tasks))):
            for file in self.run.path.glob(f"encoders/{name}.*"):
                _copy(file, target.encoder(name).with_suffix(file.suffix))


def data_after_fork(config: Config) -> Data:
    """Return the data of a branch, which knows what was learned and forgotten before its fork."""
    fork = Fork.of(config)
    own = Run(config.run_dir) if config.run_dir else None
    if own and not fork and own.exists and not own.finished and (origin := own.record()["origin"]):
        fork = Fork(own, origin["tasks"])  # a branch that was stopped does without its parent
    past = fork and fork.run.past(may_grow=True)
    return past.until(fork.tasks).before(config.data) if fork and past else config.data


def identity_of(config: Config, manifest: Manifest, loader: str, precision: str, fork: Fork | None = None) -> Identity:
    """Return the identity of the run that a config asks for, with its lineage if it goes on from a fork."""
    identity = identify(config, manifest, loader, precision)
    if fork:
        return with_lineage(identity, fork.run.identity_as_today(config), fork.tasks)
    fork = Fork.of(config)
    if fork is None:
        return identity
    fork.check(config)
    parent = fork.run.identity_as_today(config)
    _check_the_stream(fork, parent, identity)
    pauses = {PAUSES: parent[PAUSES]} if PAUSES in parent else {}
    return with_lineage(Identity({**identity, **pauses}), parent, fork.tasks)


def _check_the_stream(fork: Fork, parent: Identity, branch: Identity) -> None:
    if parent.tasks != branch.tasks or parent[ENCODING] != branch[ENCODING]:
        lines = tasks_in_words(parent.tasks, branch.tasks or []) or ["data.loader gives other pixels"]
        raise UserError(
            f"A branch runs on the stream of {fork.run.path}: {'; '.join(lines)}.\n"
            "For other tasks, copy the run and use `ucl-dist continue --from TASK` on the copy."
        )
    cuts = differences(keys_at(parent, fork.tasks - 1), branch).keys() & {"stream.batch", "update.enabled"}
    if cuts and branch["stream.mode"] == "online":
        raise UserError(f"Online, a batch may span the end of a task, so {listing(cuts)} cannot change in a branch.")


@dataclass(frozen=True)
class Stage(Run):
    """A run's continuation. Only the process that holds the run's lock may change it."""

    tasks: int = 0  # that it takes over from the run

    @classmethod
    def of(cls, run: Run, tasks: int = 0) -> "Stage":
        return cls(run.path / STAGE, tasks)

    @property
    def home(self) -> Run:
        return Run(self.path.parent)

    def encoder(self, name: str) -> Path:
        is_taken_over = name == START or int(name.removeprefix("task-")) < self.tasks
        return self.home.encoder(name) if is_taken_over else super().encoder(name)

    def open(self, identity: Identity, pauses: list[int], is_as_if_unbroken: bool) -> None:
        """Resume a stage that was stopped, if it is the same continuation. Otherwise begin one."""
        home = self.home.record()
        origin: Origin = {"run": home["id"], "tasks": self.tasks, "serial": self.home.checkpoints.next_serial}
        record: Record = {**home, "pauses": pauses, "is_as_if_unbroken": is_as_if_unbroken, "origin": origin}
        record["identity"] = with_marks(identity, record)
        if (
            self.exists
            and self._tasks_taken_over() == self.tasks
            and not differences(self.identity(), record["identity"])
        ):
            return
        shutil.rmtree(self.path, ignore_errors=True)
        write_json(self.path / "run.json", record)

    def commit(self) -> None:
        """Move into the run, if the stage has finished. Its results move last, so this can be repeated."""
        if not self.finished:
            return
        home = self.home.path
        results = self.path / "results.json"
        with writing(home):
            # What scored the other stream no longer describes the run.
            for file in (*home.glob("scores/*.json"), *home.glob("evaluations/*.json")):
                _move(file, file.parent / f"of-{len(self.home.results()['tasks'])}-tasks" / file.name)
            if not (self.path / CLEARED).exists():
                self._remove_what_is_undone()
            files = [path for path in self.path.rglob("*") if path.is_file() and not path.is_symlink()]
            for file in sorted(
                set(files) - {results, self.path / CLEARED}, key=lambda path: (path.parent == self.path, path)
            ):
                _move(file, home / file.relative_to(self.path))
            self.home.page.unlink(missing_ok=True)
            _move(results, home / results.name)
            shutil.rmtree(self.path)

    def _remove_what_is_undone(self) -> None:
        if self.exists and self.record()["origin"]:
            tasks = self._tasks_taken_over()
            self.home.checkpoints.forget(after=tasks)
            if tasks in self.home.checkpoints.task_ends:  # the stage's copy has lost what its methods had no use for
                for file in self.checkpoints.folder.glob(f"*-tasks{tasks}.safetensors"):
                    file.unlink()
            self.home.memory_pixels.unlink(missing_ok=True)  # the stage brings its own, if it has a memory
            for file in self.home.path.glob("encoders/task-*"):
                if int(file.stem.removeprefix("task-")) >= tasks:
                    file.unlink()
        (self.path / CLEARED).touch()

    def _tasks_taken_over(self) -> int:
        origin = self.record()["origin"]
        return origin["tasks"] if origin else len(self.home.results()["tasks"])


def _copy(file: Path, target: Path) -> None:
    if file.exists() and file != target:
        with replacing(target) as partial:
            shutil.copyfile(file, partial)


def _move(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    file.replace(target)
