"""A run's folder. Nothing here imports PyTorch or runs a plug-in."""

import json
import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import yaml

from ucl_dist.config import Config
from ucl_dist.config.data import Data
from ucl_dist.config.text import Tree, parse_tree
from ucl_dist.data.shards.manifest import Manifest, load_manifest
from ucl_dist.data.shards.prepared import Past
from ucl_dist.data.shards.seen import SEEN
from ucl_dist.data.sources import layouts
from ucl_dist.evaluation.records import EncoderScores, Keys, Results, summaries
from ucl_dist.experiments import migrations
from ucl_dist.experiments.identity import Identity, differences, experiment, identity_hash
from ucl_dist.experiments.plugins import Plugin
from ucl_dist.experiments.record import FORMAT, Launch, Record, Start, new_record, with_marks, with_subsets
from ucl_dist.runtime.errors import UserError, listing
from ucl_dist.runtime.locks import is_locked, locked
from ucl_dist.runtime.storage import clearing_partials, read_json, read_text, write_json, write_text, writing

if TYPE_CHECKING:
    from ucl_dist.engine.checkpoints import Checkpoints

log = logging.getLogger(__name__)

EVALUATION_FORMAT = 2
RUNS = Path("runs")
START = "untrained"  # the starting encoder's name, whether or not it is pretrained
ACCEPTED = "accepted"  # the newest encoder that is under no alarm
STAGE = ".continuing"
FOLDERS = ("checkpoints", "encoders", "plugins", "scores", "evaluations")


class BusyError(UserError):
    """Another process is working on the run."""

    status = 5


def target_of(on: str) -> str:
    """Return what `--on` names, however a path is spelled."""
    return on if on in layouts.built_in() else str(Path(on).expanduser().resolve())


def encoder_of(task: int) -> str:
    return f"task-{task:03d}"


@dataclass(frozen=True)
class Run:
    """Reads and writes the files of one run. It holds no state of its own."""

    path: Path

    @property
    def home(self) -> "Run":
        """Return the run that this folder belongs to, which is another only for a stage."""
        return self

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Be the folder's one writer. At the end, remove the partial files that killed writers left in it."""
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.lock, refusal=f"Another process is running {self.path}."))
            except UserError as refusal:
                raise BusyError(str(refusal)) from None
            for name in (".", "scores/measured", *FOLDERS):
                stack.enter_context(clearing_partials(self.path / name))
            yield

    @property
    def alarm(self) -> Path:
        """It says what is wrong with the newest encoder, while the run has not finished."""
        return self.path / "alarm.txt"

    @property
    def error(self) -> Path:
        return self.path / "error.txt"

    @property
    def page(self) -> Path:
        return self.path / "report.html"

    @property
    def log(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def store(self) -> Path:
        """Return the folder with each score that has been measured, by encoder, data and protocol."""
        return self.path / "scores" / "measured"

    @property
    def checkpoints(self) -> "Checkpoints":
        from ucl_dist.engine.checkpoints import Checkpoints

        return Checkpoints(self.path / "checkpoints")

    @property
    def memory_pixels(self) -> Path:
        return self.path / "memory.npz"

    @property
    def inherited(self) -> Path:
        """Return the hashes of the images that its starting weights were trained on, where a run or an export knows
        them.
        """
        return self.path / "inherited.npy"

    @property
    def data(self) -> Path:
        """Return the path of a copy of its dataset's manifest, which outlasts the images."""
        return self.path / "data.json"

    @property
    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    @property
    def finished(self) -> bool:
        return (self.path / "results.json").is_file()

    @property
    def state(self) -> str:
        if self.finished:
            return "finished"
        locked = is_locked(self.lock)
        if locked:
            return "running"
        if self.error.exists():
            return "failed"
        return "unknown" if locked is None else "stopped"

    def cause(self) -> str:
        """Return the cause of its failure: a message's first line, or a traceback's last."""
        lines = read_text(self.error).strip().splitlines()[1:] if self.error.exists() else []
        return (lines[-1] if lines[0].startswith("Traceback") else lines[0]) if lines else ""

    def record(self) -> Record:
        """Read run.json."""
        if not self.exists:
            raise UserError(f"{self.path} is not a run's folder: it has no run.json.")
        stored = read_json(self.path / "run.json", FORMAT)
        if not stored.keys() >= {"identity", "starts"}:
            raise UserError(f"{self.path / 'run.json'} is damaged, or was not written by ucl-dist.")
        if stored["format"] < FORMAT:
            return migrations.record(stored, self._written_config() if stored["format"] == 1 else {})
        return cast(Record, {**stored, "identity": Identity(stored["identity"])})

    def needs_plugin(self, reason: str) -> UserError:
        copies = [self.path / copy for copy in self.record()["plugins"]]
        where = f"\nThe run keeps a copy, which you may read first: {listing(copies)}" if copies else ""
        return UserError(f"{reason} Loading a run runs no code, so name it: --plugin FILE.{where}")

    def manifest(self) -> Manifest | None:
        """None for a run that has not been started since format 3."""
        return load_manifest(self.data)

    def past(self, may_grow: bool) -> Past | None:
        """Return its tasks, if it can do without their images."""
        manifest = self.manifest()
        if manifest is None or manifest.has_labelled_stream or not manifest.task_names:
            return None
        return Past(manifest, may_grow, self.memory_pixels if may_grow else None, self.path / SEEN)

    def encoder(self, name: str) -> Path:
        return self.path / "encoders" / f"{name}.safetensors"

    def encoder_name(self, task: str | int) -> str:
        """Name the encoder after a task, by its number or name; or the `accepted`, `last`, `best` or `untrained`."""
        numbers = sorted(int(path.stem.removeprefix("task-")) for path in self.path.glob("encoders/task-*.safetensors"))
        saved = [START, *numbers]
        if task in (ACCEPTED, "last", "best") and not self.finished:
            raise UserError(f"{self.path} has not finished. Name a saved encoder with --task: {listing(saved)}.")
        if task == ACCEPTED:
            return self._accepted()
        tasks = self.results()["tasks"] if self.finished else []
        by_name = {one["name"]: number for number, one in enumerate(tasks) if not isinstance(task, int)}
        fixed: dict[str, Any] = {word: number for number in numbers for word in (str(number), encoder_of(number))}
        fixed.update(last=len(tasks) - 1, untrained=START, pretrained=START)
        word = str(task)
        if by_name.get(word, fixed.get(word)) != fixed.get(word, by_name.get(word)):
            raise UserError(
                f"'{word}' is a task's name and another's number. For the name: {encoder_of(by_name[word])}."
            )
        found: Any = self._best() if word == "best" else by_name.get(word, fixed.get(word))
        if found not in saved:
            raise UserError(f"{self.path} has no encoder for '{task}'. It has: {listing(saved, 12)}.")
        return START if found == START else encoder_of(found)

    def _accepted(self) -> str:
        results = self.results()
        *_, last = tasks = results["tasks"]
        if not last["alarm"]:
            return encoder_of(len(tasks) - 1)
        sound = [encoder_of(number) for number, task in enumerate(tasks) if not task["alarm"]]
        alarm = f"The last encoder of {self.path} is under an alarm: {last['alarm']}."
        if results["labelled"] or not (sound or results["baseline"] == "pretrained"):  # in a benchmark, none stands in
            raise UserError(f"{alarm} To take it anyway, name it: --task last.")
        name = sound[-1] if sound else START
        log.warning(
            "%s So this is %s. To take the last, name it: --task last.", alarm, name.replace(START, "its start")
        )
        return name

    def _best(self) -> str | int:
        """Find the best encoder by the headline accuracy. The start counts too, and of equals the later wins."""
        results = self.results()
        if results["headline"] is None:
            raise UserError(f"{self.path} has no labels, so no encoder is known to be the best. Take the last.")
        scores = {START: summaries(results)[results["headline"]]["untrained"]}
        scores.update(enumerate(one["accuracy"] for one in results["tasks"]))  # type: ignore[arg-type]
        return max(reversed(scores), key=lambda name: scores[name] or 0)

    def identity(self) -> Identity:
        return self.record()["identity"]

    def identity_as_today(self, config: Config) -> Identity:
        """Return the run's identity, to be compared with `experiment(config)`."""
        return migrations.as_today(self.record(), config, experiment(config), None)

    @property
    def keeps_panoramas(self) -> bool:
        """Return the `data.keep_panoramas` that the run began with, by which all its encoders read a file."""
        return self.record().get("keeps_panoramas", False)

    def data_as_read(self, data: Data) -> Data:
        """`data`, to be read as it was when this run began."""
        data = data.model_copy()
        data._keeps_copies = self.record()["keeps_copies"]
        manifest = self.manifest()
        data._sifts = manifest is not None and manifest.arrivals is not None
        data._known_classes = tuple(manifest.classes) if manifest else ()
        return data

    def config_tree(self) -> Tree:
        """Read config.yaml, with this folder and its copies of plug-ins in the place of paths that may have gone."""
        tree = migrations.config_tree(self._written_config())
        tree["run_dir"] = None
        tree.get("history", {}).update(run=None, task=None)  # it has what it needed of the run that it branched from
        tree["runs_dir"] = tree.get("runs_dir") and str(self.path.parent)
        copies = self.record()["plugins"]
        if copies:
            tree["plugins"] = [str(self.path / copy) for copy in copies]
        return tree

    def _written_config(self) -> Tree:
        path = self.path / "config.yaml"
        return parse_tree(read_text(path), str(path)) if path.is_file() else {}

    def results(self) -> Results:
        """Read the results under the scoring that was last asked for."""
        if not self.finished:
            self.record()  # which says so if this is no run at all
            raise UserError(f"{self.path} has no results.json: the run has not finished.")
        return self._read_results(self.path / "results.json")

    def _read_results(self, path: Path) -> Results:
        stored = read_json(path, FORMAT)
        if not stored.keys() >= {"knn", "evaluations"}:
            raise UserError(f"{path} is damaged, or was not written by ucl-dist.")
        return cast(Results, stored) if stored["format"] == FORMAT else migrations.results(stored, self.record())

    def all_results(self) -> list[Results]:
        """Read the results under every scoring, the last one first."""
        found = [self.results()]
        for path in sorted((self.path / "scores").glob("*.json")):
            kept = self._read_results(path)
            if differences(kept["scoring"], found[0]["scoring"]):
                found.append(kept)
        return found

    def results_under(self, scoring: Keys) -> Results | None:
        scoring = with_subsets(scoring, self.record())
        return next((one for one in self.all_results() if not differences(one["scoring"], scoring)), None)

    def last_evaluations(self, on: str | None = None) -> list[EncoderScores]:
        """Return what `ucl-dist eval` has measured of the last encoder, on the run's data or `on`, the newest last."""
        paths = sorted(self.path.glob("evaluations/*.json"), key=lambda path: (path.stat().st_mtime, path))
        if not paths or not self.finished:
            return []
        last = encoder_of(len(self.results()["tasks"]) - 1)
        found = [one for one in map(self._read_evaluation, paths) if one["encoder"] == last and one["knn"]]
        return [one for one in found if (migrations.is_scored_on(one, target_of(on)) if on else not one["on"])]

    def _read_evaluation(self, path: Path) -> EncoderScores:
        stored = read_json(path, EVALUATION_FORMAT)
        is_current = stored["format"] == EVALUATION_FORMAT
        return cast(EncoderScores, stored) if is_current else migrations.encoder_scores(stored, self.record())

    def write_results(self, results: Results) -> None:
        """Write results.json. The results of another scoring are kept beside it."""
        earlier = self.results() if self.finished else results
        if differences(earlier["scoring"], results["scoring"]):
            write_json(self.path / "scores" / f"{identity_hash(earlier['scoring'])}.json", earlier)
        write_json(self.path / "results.json", results)
        self.alarm.unlink(missing_ok=True)

    def metrics(self, every: int = 1) -> list[dict[str, Any]]:
        """Return the log's whole lines, or one in `every` of them."""
        path = self.log
        if not path.is_file():
            return []
        with path.open("rb") as file:
            lines = [_logged(line) for line in islice(file, 0, None, every) if line.endswith(b"\n")]
        if None in lines:
            log.warning("Left out %d damaged lines of %s.", lines.count(None), path)
        return [line for line in lines if line]

    def last_line(self) -> dict[str, Any] | None:
        """Return the log's last whole line."""
        path = self.log
        if not path.is_file():
            return None
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 2**14))
            lines = file.read().split(b"\n")[:-1]
        return next(filter(None, map(_logged, reversed(lines))), None)

    def progress(self) -> float:
        """Return the share of the stream that has been trained on."""
        line = self.last_line()
        return line["progress"] if line else 0.0

    def begin(self, record: Record, config: Config, identity: Identity, start: Start | None) -> None:
        """Record what the run is, and one more `start` with what it runs on. Scoring a finished run is none."""
        copies = [Plugin(path).copy_into(self.path / "plugins") for path in config.plugins]
        record["identity"] = with_marks(identity, record)
        record["launch"] = _launch(config)
        record["keeps_panoramas"] = config.data.keep_panoramas
        record["plugins"] = [str(copy.relative_to(self.path)) for copy in copies]
        if start:
            record["starts"].append(start)
            with writing(self.path):
                (self.path / "checkpoints").mkdir(parents=True, exist_ok=True)
        write_json(self.path / "run.json", record)

        tree = config.model_dump(mode="json")
        tree["data"]["root"] = str(config.data.source)
        tree["train"]["stop_after"] = None
        write_text(self.path / "config.yaml", yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))
        self.error.unlink(missing_ok=True)


def first_record(config: Config, identity: Identity, scoring: Keys) -> Record:
    record = new_record(identity_hash(identity), identity, scoring)
    record["tracker_id"] += f"-{secrets.token_hex(4)}"  # a tracker drops the steps that it has had
    return record


def _launch(config: Config) -> Launch | None:
    changes = config.history.changes
    return None if changes is None else {"size": config.history.size, "changes": list(changes)}


def _logged(line: bytes) -> dict[str, Any] | None:
    try:
        values = json.loads(line)
        return values if values.keys() >= {"step", "crops", "progress", "seconds"} else None
    except (ValueError, AttributeError):
        return None


def folders_below(paths: list[Path]) -> Iterator[Path]:
    """Yield the folders that are named and those at any depth in them, through links too, each once."""
    seen = set()
    for path in paths:
        if not path.is_dir():
            raise UserError(f"There is no folder {path}.")
        for parent, folders, files in os.walk(path, followlinks=True):
            real = os.path.realpath(parent)
            skipped = (STAGE, *(FOLDERS if "run.json" in files else ()))
            folders[:] = [] if real in seen else sorted(name for name in folders if name not in skipped)
            if real not in seen:
                seen.add(real)
                yield Path(parent)


def find_runs(paths: list[Path]) -> list[Run]:
    return [Run(folder) for folder in folders_below(paths) if Run(folder).exists]
