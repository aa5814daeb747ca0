"""The types of all that scoring stores. Each is its own JSON. Nothing here imports PyTorch.

An evaluation and a run's scores also have an entry for each further protocol, under that protocol's name.
"""

from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict, cast

Row = list[float | None]  # a score for each task or group of test images, or None where it has no score
Matrix = list[Row]  # a row for the encoder after each task
Keys = dict[str, Any]  # config keys with their values, and the few other entries of an identity or a scoring

KNN = ("all_classes", "seen_classes", "within_task")
ACCURACY = "accuracy"


class Work(TypedDict):
    """How much a run had trained."""

    crops: int
    backward_crops: int | None  # None where an earlier release took side gradients, and did not count them


class Moment(Work):
    """The place in a run at which an encoder was scored."""

    step: int
    row: int | None  # the task that had just ended. It is None at the start and inside a task
    memory: list[int]  # the memory's images by class or, where training images have no labels, by task


class Measured(TypedDict, total=False):
    """What the protocols found of one encoder."""

    all_classes: Row | None
    seen_classes: Row | None
    within_task: Row | None
    seen_matrix: Matrix  # of the starting encoder: its `seen_classes` after each task
    effective_rank: float
    right: str  # a bit for each scored image, in base 64: whether the headline protocol gets it right
    starting_rank: float  # without labels: the starting encoder's rank on the same images
    drift: float | None


class Evaluation(Moment, Measured):
    """One point of a run's curves."""


class Summary(TypedDict, total=False):
    """One protocol's scores along a run. docs/results.md defines the figures."""

    accuracy: float | None  # the last encoder's score, whatever the protocol measures
    untrained: float | None
    forgetting: float | None
    backward_transfer: float | None
    forward_transfer: float | None
    average_accuracy: float | None
    matrix: Matrix
    untrained_row: Row
    by_task: Row  # in place of `matrix`, where only one encoder was scored
    undefined: dict[str, str]  # the reason for each figure that is None
    forgetting_as_in: str
    mean_over: str
    # kNN has these.
    k: int
    temperature: float
    untrained_forgetting: float | None
    untrained_backward_transfer: float | None
    untrained_average_accuracy: float | None
    # Other protocols have these.
    measure: str
    words: str
    setting: Keys  # the options and the code that must be equal for two scores to share a column
    seen_matrix: Matrix | None
    seen_average_accuracy: float | None
    untrained_seen_average_accuracy: float | None


class Change(TypedDict):
    """A difference in points, with its 95% interval."""

    change: float
    low: float | None
    high: float | None


class TaskReport(TypedDict):
    """What one task did to the encoder."""

    name: str
    accuracy: float | None
    from_start: Change | None
    from_last: Change | None
    lost_most: dict[str, float] | None
    effective_rank: float
    drift: float | None
    alarm: str | None


class Images(TypedDict):
    bank: int
    test: int
    left_out: NotRequired[int]
    stream: NotRequired[list[int]]


class Scores(TypedDict):
    """All that depends on how a run's encoders are scored."""

    scoring: Keys
    split: Literal["test", "validation"]
    baseline: Literal["untrained", "pretrained"]
    headline: str | None
    images: Images
    knn: dict[str, Summary | None]
    linear: Summary | None
    protocols: list[str]  # the names of those beside kNN


class History(Scores):
    """The scores of all of a run's encoders."""

    alarm: str | None
    tasks: list[TaskReport]
    classes: list[str]
    groups: list[str] | None
    evaluations: list[Evaluation]


class Training(Work):
    """What no scoring changes."""

    format: int
    steps: int
    seconds: float
    world_size: int
    loader: str
    precision: str
    idle: list[str]  # the strategies that never acted
    verdicts: list[Mapping[str, Any] | None]  # one for each task, where updates are checked
    class_list: bool
    labelled: bool
    task_classes: list[list[int]] | None


class Results(Training, History):
    """The contents of results.json."""


class EncoderScores(Scores):
    """What `ucl-dist eval` writes of one encoder."""

    format: int
    encoder: str
    on: str | None
    settings: Keys  # the scoring, with all keys that say how the data was read


def row_of(measured: Measured, name: str) -> Row | None:
    """Return one protocol's scores of an encoder, or None where it has none."""
    return cast(Mapping[str, Row | None], measured).get(name)


def protocols_of(start: Evaluation) -> list[str]:
    """Return the names of the protocols under which a run's starting encoder has a row."""
    further = [name for name in start if not is_reserved(name) and not name.endswith(("_seen", "_seen_matrix"))]
    return [name for name in (*KNN, *further) if row_of(start, name)]


def summaries(scores: Scores) -> dict[str, Summary]:
    """Return the summary of each protocol that is defined, by its name."""
    further = {name: cast(Mapping[str, Summary | None], scores)[name] for name in scores["protocols"]}
    return {name: summary for name, summary in {**scores["knn"], **further}.items() if summary}


def figure_of(summary: Summary, key: str) -> float | None:
    return cast(Mapping[str, float | None], summary).get(key)


def is_reserved(name: str) -> bool:
    """Return whether the records use a name, so that no protocol can have it."""
    taken = {*Evaluation.__annotations__, *Results.__annotations__, *EncoderScores.__annotations__}
    return name in taken - {"linear"}
