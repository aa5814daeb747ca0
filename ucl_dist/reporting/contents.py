"""What a table says, in any format: its columns, its cells and its notes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ucl_dist.evaluation.metrics import forgetting_words
from ucl_dist.experiments.identity import CODE
from ucl_dist.reporting import ranking
from ucl_dist.reporting.groups import Group, by_benchmark
from ucl_dist.reporting.summary import percent

SO_FAR = "seen_average_accuracy"
MAIN = ("accuracy", "forgetting", "untrained")
MORE = ("backward_transfer", "forward_transfer", "average_accuracy")
TITLES = {SO_FAR: "stream mean", f"untrained_{SO_FAR}": "untrained stream mean"}
LEGEND = "Percent: mean ± sample deviation over seeds."
OTHER_CODE = (
    "A hash after a part's name stands for its code: rows with different hashes were trained by different code."
)
MEANINGS = {
    SO_FAR: "Stream mean: the mean over the stream of the accuracy on the classes so far.",
    "memory": "Memory: how many images the replay memory can hold.",
    "backward_crops": "Backward crops: those, of any size, that went through a backward pass in training.",
}


@dataclass(frozen=True)
class Options:
    more: bool = False
    columns: Sequence[str] = ()  # in place of the usual ones
    label: str = "tab:results"


class Cell(NamedTuple):
    text: str
    is_bold: bool = False


def columns_of(rows: Sequence[Group], options: Options) -> list[str]:
    """Choose the columns.

    Where the protocol itself changes along the stream, the starting encoder's figure follows each.
    """

    def exists(key: str) -> bool:
        return any(row.by_seed(key) for row in rows)

    if options.columns:
        return list(dict.fromkeys(options.columns if "accuracy" in options.columns else ["accuracy", *options.columns]))
    scores = [key for main in (*MAIN, *MORE * options.more) for key in (main, f"untrained_{main}")]
    scores += [SO_FAR, f"untrained_{SO_FAR}"] if options.more else [SO_FAR]
    published = ["published"] if any(row.published for row in rows) else []
    costs = ["memory", "backward_crops"] if any(row.memory for row in rows) else ["backward_crops"]
    return ["seeds", *(key for key in scores if key in MAIN + MORE or exists(key)), *costs, *published]


def title_of(key: str, rows: Sequence[Group]) -> str:
    if key == "accuracy":
        return next((row.measure for row in rows if row.scores), key)
    return TITLES.get(key, key.replace("_", " ")).replace("untrained", rows[0].baseline)


def column(key: str, rows: Sequence[Group]) -> list[Cell]:
    bold = set(ranking.best(rows, key))
    return [Cell(_text(row, key), row in bold) for row in rows]


def _text(row: Group, key: str) -> str:
    if key == "seeds":
        return f"{len(row.results)}" + (f" (+{row.unfinished} unfinished)" if row.unfinished else "")
    if key == "memory":
        return f"{row.memory:,}"
    if key == "backward_crops":
        return rounded_count(row.backward_crops)
    if key == "published":
        figure = row.published
        forgetting = f" ({percent(figure.forgetting)})" if figure and figure.forgetting is not None else ""
        return percent(figure.accuracy if figure else None) + forgetting
    centre, spread = row.spread(key)
    return percent(centre) + ("" if spread is None else f" ± {spread:.2f}")


def rounded_count(count: float | None) -> str:
    if count is None:
        return "-"
    unit, letter = next((pair for pair in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if count >= 0.9995 * pair[0]), (1, ""))
    return f"{count / unit:.3g}{letter}"


def remarks_on(row: Group, keys: Sequence[str]) -> list[str]:
    """Return its protocol, how it was tuned, and why a figure or a name is missing."""
    missing = [
        f"{key.replace('_', ' ')} is undefined, since {why}" for key, why in row.undefined.items() if key in keys
    ]
    idle = [f"the strategy {name} was on, and never acted" for name in row.idle]
    has_forgetting = "forgetting" in keys and row.by_seed("forgetting")
    formula = [f"forgetting is {forgetting_words(row.scores[0])}"] if has_forgetting else []
    return list(filter(None, [row.protocol, *formula, *_tuning(row), *missing, *idle]))


def _tuning(row: Group) -> list[str]:
    choice = row.choice
    if choice is None or not choice.varied:
        return []
    values = ", ".join(f"{key}={row.identity.get(key)}" for key in choice.varied)
    seeds = "one seed" if choice.seeds == 1 else f"the mean of {choice.seeds} seeds"
    where = f"on {100 * choice.share:g}% of the training images, held out"
    return [f"settings are the best of {choice.cells} by {choice.protocol} accuracy {where}, in {seeds}", values]


def notes_on(groups: Sequence[Group], options: Options, for_paper: bool) -> list[str]:
    """Return the protocol of every figure, and the source of every published one."""

    def names(row: Group) -> tuple[str, str]:
        return (row.benchmark_title, row.title) if for_paper else (row.benchmark, row.label)

    benchmarks = [(rows, columns_of(rows, options)) for rows in by_benchmark(groups)]
    subjects = defaultdict(list)  # of each remark
    for rows, keys in benchmarks:
        finished = [row for row in rows if row.results]
        rows_with = defaultdict(list)
        for row in finished:
            for remark in dict.fromkeys(filter(None, [*remarks_on(row, keys), row.setting, row.shared])):
                rows_with[remark].append(names(row)[1])
        for remark, some in rows_with.items():
            subjects[remark].append(", ".join([names(rows[0])[0], *(some if len(some) < len(finished) else [])]))
    by_subject = defaultdict(list)
    for remark, own in subjects.items():
        by_subject[" and ".join(own)].append(remark)
    notes = [LEGEND, *(f"{subject}: {'; '.join(remarks)}." for subject, remarks in by_subject.items())]
    notes += dict.fromkeys(row.variant for row in groups if row.variant)
    notes += [OTHER_CODE] if any(key.startswith(CODE) and not row.idle for row in groups for key in row.details) else []
    notes += [meaning for key, meaning in MEANINGS.items() if any(key in keys for _, keys in benchmarks)]
    notes += dict.fromkeys(remark for rows, keys in benchmarks for remark in ranking.remarks(rows, keys))
    for rows, keys in benchmarks:
        verdicts = {title_of(key, rows): ranking.verdict(rows, key, lambda row: names(row)[1]) for key in keys}
        told = "; ".join(f"the best {title} {verdict}" for title, verdict in verdicts.items() if verdict)
        notes += [f"On {names(rows[0])[0]}, {ranking.TEST}: {told}."] if told else []
    shown = [row for rows, keys in benchmarks for row in rows if row.published and "published" in keys]
    for note in dict.fromkeys(row.published.note for row in shown if row.published):
        rows = [row for row in shown if row.published and row.published.note == note]
        what = (
            "accuracy (forgetting)" if any(row.published and row.published.forgetting for row in rows) else "accuracy"
        )
        notes.append(f"Published {what} for {', '.join(dict.fromkeys(names(row)[1] for row in rows))}: {note}.")
    return notes
