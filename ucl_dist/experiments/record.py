"""The type of run.json, which is its own JSON."""

from typing import NotRequired, TypedDict

from ucl_dist.evaluation.records import Keys
from ucl_dist.experiments.identity import PAUSES, SUBSETS, UNCORRECTED, Identity

FORMAT = 4  # of run.json, results.json and metrics.jsonl


class Start(TypedDict):
    """One start of a run, and what it ran on."""

    time: str
    device: str
    processes: int
    loader: str
    dataset: str  # its folder's name
    commit: str | None
    versions: dict[str, str]
    slurm_job: NotRequired[str | None]
    runs_on_gpu: NotRequired[int]


class Launch(TypedDict):
    """What the user asked for beyond the benchmark's and the method's presets."""

    size: str | None
    changes: list[str]


class Origin(TypedDict):
    """The end of a task, in this run or in another, from which the run last went on."""

    run: str  # that run's id
    tasks: int  # that were done
    serial: int  # of the first checkpoint since


class Record(TypedDict):
    format: int
    id: str
    tracker_id: str
    identity: Identity
    scoring: Keys  # that the run began with
    plugins: list[str]  # the copies of its plug-ins, within its folder
    starts: list[Start]
    launch: Launch | None  # None for a run of an earlier release, or of a file without presets
    origin: Origin | None
    pauses: list[int]  # the tasks before which the stream had ended once
    is_as_if_unbroken: bool  # whether those pauses cut no batch short
    keeps_panoramas: NotRequired[bool]  # a run without it shrinks them
    # What a run of an earlier release did differently.
    keeps_copies: bool  # identical files all count
    subsets: str | None  # how it draws subsets, unless that is by class
    uncorrected: str | None  # the code that it began with, if that was corrected before methods had revisions
    marks_its_start: bool  # it makes its folder of checkpoints before its first step


def new_record(id_: str, identity: Identity, scoring: Keys) -> Record:
    return {
        "format": FORMAT,
        "id": id_,
        "tracker_id": id_,
        "identity": identity,
        "scoring": scoring,
        "plugins": [],
        "starts": [],
        "launch": None,
        "origin": None,
        "pauses": [],
        "is_as_if_unbroken": True,
        "keeps_copies": False,
        "subsets": None,
        "uncorrected": None,
        "marks_its_start": True,
    }


def with_subsets(keys: Keys, record: Record) -> Keys:
    """Add to a run's scoring or identity how the run draws images, if it draws any and not as today's runs do."""
    return {**keys, SUBSETS: record["subsets"]} if record["subsets"] and "data.split_seed" in keys else keys


def with_marks(identity: Identity, record: Record) -> Identity:
    """Add to an identity all that sets the recorded run apart from one that begins today."""
    uncorrected = {UNCORRECTED: record["uncorrected"]} if record["uncorrected"] else {}
    pauses = {} if record["is_as_if_unbroken"] else {PAUSES: record["pauses"]}
    return Identity({**with_subsets(identity, record), **uncorrected, **pauses})
