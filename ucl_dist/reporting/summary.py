"""A run's scores on the console. None is shown without its protocol and the starting encoder's score."""

from typing import Any

from rich import box
from rich.table import Table

from ucl_dist.evaluation.change import COLLAPSED
from ucl_dist.evaluation.metrics import CASSLE, LINEAR, PROTOCOLS, forgetting_words, mean, summaries
from ucl_dist.runtime.console import console, printable

NEEDS_LABELS = "Accuracy needs labels: name a labelled set in data.labelled."
DRIFT = "Drift is the percentage of an image's nearest neighbours at the start that are so no longer."


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def interval(difference: dict[str, float | None] | None) -> str:
    if difference is None:
        return "-"
    bounds = "" if difference["low"] is None else f" [{difference['low']:+.2f}, {difference['high']:+.2f}]"
    return f"{difference['change']:+.2f}{bounds}"


def short_words(protocol: str, k: object) -> str:
    return f"{protocol} kNN (k={k})" if protocol in PROTOCOLS else f"{protocol} probe"


def protocol_words(protocol: str, summary: dict[str, Any], split: str) -> str:
    """What follows the protocol's name."""
    over = summary.get("mean_over", "images")  # an earlier `eval --on` has one task
    if protocol == LINEAR:
        return f"probe on the {split} images, logistic regression with C=1, mean over {over}"
    if protocol == CASSLE:
        how = f"{summary['epochs']} epochs of SGD at {summary['lr']:g} on augmented images"
        return f"probe on the {split} images, {how}, mean over {over}"
    return f"kNN on the {split} images, k={summary['k']}, temperature={summary['temperature']}, mean over {over}"


def protocol_lines(results: dict[str, Any]) -> str:
    """Of kNN, and of each probe."""
    defined = {name: summary for name, summary in summaries(results).items() if summary}
    knn = results["headline"] if results["headline"] in PROTOCOLS else next(iter(defined))
    probes = [
        f"{name} {protocol_words(name, defined[name], results['split'])}"
        for name in (LINEAR, CASSLE)
        if name in defined
    ]
    return "; ".join([protocol_words(knn, defined[knn], results["split"]), *probes])


def one_line(results: dict[str, Any]) -> str:
    alarm = f"{results['alarm'].upper()}: " if results["alarm"] else ""
    name = results["headline"]
    if name is None:
        return f"{alarm}{_without_labels(results['tasks'][-1])}; no labels"
    scores = summaries(results)[name]
    protocol = f"{name} kNN, k={scores['k']}" if name in PROTOCOLS else f"{name} probe"
    images = f"{results['images']['bank']:,} in the bank, {results['images']['test']:,} scored"
    start = f"{results['baseline']} {percent(scores['untrained'])}"
    return f"{alarm}{percent(scores['accuracy'])} ({start}; {protocol}, {results['split']}; {images})"


def _without_labels(evaluation: dict[str, Any]) -> str:
    return f"effective rank {evaluation['effective_rank']:.1f}, drift {percent(evaluation['drift'])}"


def evaluation_line(
    evaluation: dict[str, Any], start: dict[str, Any], protocol: str | None, k: object, baseline: str, task: str = ""
) -> str:
    when = baseline.title() if evaluation is start else f"After task {task}" if task else f"Step {evaluation['step']}"
    if protocol is None:
        return f"{when}: {_without_labels(evaluation)}"
    before = "" if evaluation is start else f", {baseline} {percent(mean(start[protocol]))}"
    return f"{when}: {short_words(protocol, k)} {percent(mean(evaluation[protocol]))}{before}"


def lost_words(task: dict[str, Any]) -> str:
    return ", ".join(f"{name} {points:+.1f}" for name, points in (task["lost_most"] or {}).items()) or "-"


def task_lines(task: dict[str, Any]) -> str:
    changes = f"{interval(task['from_start'])} from the start, {interval(task['from_last'])} from the last task"
    return f"  {changes} (95%)" + (f"; lost most: {lost_words(task)}" if task["lost_most"] else "")


def alarm_line(task: dict[str, Any]) -> str:
    if task["alarm"] == COLLAPSED:
        what = f"has collapsed: the effective rank of its features is {task['effective_rank']:.2f}"
    else:
        what = f"is clearly below its start: {interval(task['from_start'])} points"
    return f"After task {task['name']}, the encoder {what}. Lower optimizer.lr or optimizer.weight_decay."


def task_table(results: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The header and the rows."""
    tasks = results["tasks"]
    if results["headline"] is None:
        rows = [[task["name"], f"{task['effective_rank']:.1f}", percent(task["drift"])] for task in tasks]
        return ["after task", "effective rank", "drift"], rows
    return ["after task", "accuracy", "from the start, 95%", "from the last task", "lost most since the start"], [
        [
            one["name"],
            percent(one["accuracy"]),
            interval(one["from_start"]),
            interval(one["from_last"]),
            lost_words(one),
        ]
        for one in tasks
    ]


def remarks(results: dict[str, Any]) -> list[str]:
    """What a reader of these scores must know."""
    lines = [alarm_line(results["tasks"][-1])] if results.get("alarm") else []
    scores = summaries(results)[results["headline"]] if results["headline"] else {}
    undefined = scores.get("undefined", {})
    if "forgetting" in undefined:
        lines.append(f"Forgetting is undefined: {undefined['forgetting']}.")
    elif scores.get("forgetting") is not None:
        lines.append(f"Forgetting is {forgetting_words(scores)}.")
    linear = results.get(LINEAR) or {}
    if linear.get("seen_average_accuracy") is not None:
        lines.append(
            f"On the classes so far, the linear probe's mean over the stream is {linear['seen_average_accuracy']:.2f}, "
            f"and the {results['baseline']} encoder's {linear['untrained_seen_average_accuracy']:.2f}."
        )
    frozen = (results["knn"]["seen_classes"] or {}).get("untrained_forgetting")
    if frozen is not None and results["knn"]["seen_classes"]["forgetting"] is not None:
        lines.append(
            f"As classes are added, the {results['baseline']} encoder's seen_classes forgetting is {frozen:.2f}."
        )
    if results["images"].get("left_out"):
        lines.append(f"{results['images']['left_out']:,} copies of training images were left out of the scored ones.")
    return lines + [f"The strategy {name} never acted." for name in results.get("idle", [])]


def show_results(results: dict[str, Any]) -> None:
    if results.get("task_classes", "") is None:
        header, rows = task_table(results)
        by_task = Table(*header[:4], box=box.SIMPLE_HEAD)  # which fit a terminal
        for row in rows[-20:]:
            by_task.add_row(*map(printable, row[:4]))
        console.print(by_task)
    if results["headline"] is None:
        console.print(printable("\n".join([DRIFT, NEEDS_LABELS, *remarks(results)])))
        return
    table = Table("protocol", box=box.SIMPLE_HEAD)
    for title in ("accuracy", "forgetting", results["baseline"]):
        table.add_column(title, justify="right")
    for name, scores in {**results["knn"], LINEAR: results.get(LINEAR)}.items():
        if scores is not None:
            figures = [percent(scores[key]) for key in ("accuracy", "forgetting", "untrained")]
            table.add_row(name, *figures, style="bold" if name == results["headline"] else None)
    for name, probe in results.get("probes", {}).items():
        table.add_row(name, percent(probe["accuracy"]), "-", percent(probe["untrained"]))
    console.print(table)
    console.print(printable("\n".join([f"In percent. {protocol_lines(results)}.", *remarks(results)])))
