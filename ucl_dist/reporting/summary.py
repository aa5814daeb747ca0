"""A run's scores on the console. None is shown without its protocol and the starting encoder's score."""

from collections.abc import Sequence

from rich import box
from rich.table import Table

from ucl_dist.evaluation.change import COLLAPSED
from ucl_dist.evaluation.metrics import forgetting_words, mean
from ucl_dist.evaluation.records import (
    ACCURACY,
    KNN,
    Change,
    Evaluation,
    Results,
    Scores,
    Summary,
    TaskReport,
    figure_of,
    row_of,
    summaries,
)
from ucl_dist.runtime.console import console, printable

NEEDS_LABELS = "Accuracy needs labels: name a labelled set in data.labelled."
LOST = "lost most since the start"
DRIFT = "Drift is the percentage of an image's nearest neighbours at the start that are so no longer."


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def interval(difference: Change | None) -> str:
    if difference is None:
        return "-"
    bounds = "" if difference["low"] is None else f" [{difference['low']:+.2f}, {difference['high']:+.2f}]"
    return f"{difference['change']:+.2f}{bounds}"


def short_words(protocol: str, k: object) -> str:
    return f"{protocol} kNN (k={k})" if protocol in KNN else f"{protocol} probe"


def protocol_words(protocol: str, summary: Summary, split: str) -> str:
    """Return the words that follow a protocol's name."""
    if protocol in KNN:
        how = f"k={summary['k']}, temperature={summary['temperature']}"
        return f"kNN on the {split} images, {how}, mean over {summary['mean_over']}"
    words = summary["words"]
    words = words[0].lower() + words[1:] if words[1:2].islower() else words
    return f"on the {split} images, {words}, mean over {summary['mean_over']}"


def protocol_lines(results: Scores) -> str:
    """Describe kNN once, and each further protocol."""
    defined = summaries(results)
    knn = results["headline"] if results["headline"] in KNN else next(iter(defined))
    further = [f"{name} {protocol_words(name, defined[name], results['split'])}" for name in defined if name not in KNN]
    return "; ".join([protocol_words(knn, defined[knn], results["split"]), *further])


def one_line(results: Results) -> str:
    alarm = f"{results['alarm'].upper()}: " if results["alarm"] else ""
    name = results["headline"]
    if name is None:
        return f"{alarm}{_without_labels(results['tasks'][-1])}; no labels"
    scores = summaries(results)[name]
    protocol = f"{name} kNN, k={scores['k']}" if name in KNN else f"{name} probe"
    images = f"{results['images']['bank']:,} in the bank, {results['images']['test']:,} scored"
    start = f"{results['baseline']} {percent(scores['untrained'])}"
    return f"{alarm}{percent(scores['accuracy'])} ({start}; {protocol}, {results['split']}; {images})"


def _without_labels(evaluation: Evaluation | TaskReport) -> str:
    return f"effective rank {evaluation['effective_rank']:.1f}, drift {percent(evaluation['drift'])}"


def evaluation_line(
    evaluation: Evaluation, start: Evaluation, protocol: str | None, k: object, baseline: str, task: str = ""
) -> str:
    when = baseline.title() if evaluation is start else f"After task {task}" if task else f"Step {evaluation['step']}"
    if protocol is None:
        return f"{when}: {_without_labels(evaluation)}"
    before = "" if evaluation is start else f", {baseline} {percent(mean(row_of(start, protocol) or []))}"
    return f"{when}: {short_words(protocol, k)} {percent(mean(row_of(evaluation, protocol) or []))}{before}"


def lost_words(task: TaskReport) -> str:
    return ", ".join(f"{name} {points:+.1f}" for name, points in (task["lost_most"] or {}).items()) or "-"


def task_lines(task: TaskReport) -> str:
    changes = f"{interval(task['from_start'])} from the start, {interval(task['from_last'])} from the last task"
    return f"  {changes} (95%)" + (f"; lost most: {lost_words(task)}" if task["lost_most"] else "")


def alarm_line(task: TaskReport) -> str:
    if task["alarm"] == COLLAPSED:
        what = f"has collapsed: the effective rank of its features is {task['effective_rank']:.2f}"
    else:
        what = f"is clearly below its start: {interval(task['from_start'])} points"
    return f"After task {task['name']}, the encoder {what}. Lower optimizer.lr or optimizer.weight_decay."


def task_table(results: Results) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows."""
    tasks = results["tasks"]
    columns = {"after task": [task["name"] for task in tasks]}
    if results["headline"] is None:
        columns["effective rank"] = [f"{task['effective_rank']:.1f}" for task in tasks]
        columns["drift"] = [percent(task["drift"]) for task in tasks]
    else:
        columns["accuracy"] = [percent(task["accuracy"]) for task in tasks]
        columns["from the start, 95%"] = [interval(task["from_start"]) for task in tasks]
        columns["from the last task"] = [interval(task["from_last"]) for task in tasks]
    if results["verdicts"]:
        verdicts = [*results["verdicts"], *[None] * len(tasks)][: len(tasks)]
        columns["update"] = ["-" if not one else one["chosen"] if one["accepted"] else "rejected" for one in verdicts]
    if results["headline"]:
        columns[LOST] = [lost_words(task) for task in tasks]
    return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]


def remarks(results: Results) -> list[str]:
    """Return what a reader of these scores must know."""
    lines = [alarm_line(results["tasks"][-1])] if results["alarm"] else []
    scores = summaries(results)[results["headline"]] if results["headline"] else {}
    undefined = scores.get("undefined", {})
    if "forgetting" in undefined:
        lines.append(f"Forgetting is undefined: {undefined['forgetting']}.")
    elif scores.get("forgetting") is not None:
        lines.append(f"Forgetting is {forgetting_words(scores)}.")
    linear = results["linear"] or {}
    if linear.get("seen_average_accuracy") is not None:
        lines.append(
            f"On the classes so far, the linear probe's mean over the stream is {linear['seen_average_accuracy']:.2f}, "
            f"and the {results['baseline']} encoder's {linear['untrained_seen_average_accuracy']:.2f}."
        )
    seen = results["knn"]["seen_classes"] or {}
    frozen = seen.get("untrained_forgetting")
    if frozen is not None and seen["forgetting"] is not None:
        lines.append(
            f"As classes are added, the {results['baseline']} encoder's seen_classes forgetting is {frozen:.2f}."
        )
    if results["images"].get("left_out"):
        lines.append(f"{results['images']['left_out']:,} copies of training images were left out of the scored ones.")
    return lines + [f"The strategy {name} never acted." for name in results["idle"]]


def show_results(results: Results) -> None:
    if results["task_classes"] is None:
        header, rows = task_table(results)
        shown = [place for place, title in enumerate(header) if title != LOST]  # which fit a terminal
        by_task = Table(*(header[place] for place in shown), box=box.SIMPLE_HEAD)
        for row in rows[-20:]:
            by_task.add_row(*(printable(row[place]) for place in shown))
        console.print(by_task)
    if results["headline"] is None:
        console.print(printable("\n".join([DRIFT, NEEDS_LABELS, *remarks(results)])))
    else:
        show_scores(results, remarks(results))


def show_scores(scores: Scores, notes: Sequence[str] = (), has_start: bool = True) -> None:
    """A backbone that belongs to no run is its own start, and has only one figure."""
    defined = summaries(scores)
    are_accuracies = all(summary.get("measure", ACCURACY) == ACCURACY for summary in defined.values())
    own = {ACCURACY: ACCURACY if are_accuracies else "score", "forgetting": "forgetting"} if has_start else {}
    titles = {**own, "untrained": scores["baseline"]}
    table = Table("protocol", box=box.SIMPLE_HEAD)
    for title in titles.values():
        table.add_column(title, justify="right")
    for name, one in defined.items():
        figures = (percent(figure_of(one, key)) for key in titles)
        table.add_row(name, *figures, style="bold" if name == scores["headline"] else None)
    console.print(table)
    console.print(printable("\n".join([f"In percent. {protocol_lines(scores)}.", *notes])))
