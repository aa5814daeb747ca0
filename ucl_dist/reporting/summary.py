"""A run's scores on the console. None is shown without its protocol and the untrained encoder's score."""

from typing import Any

from rich import box
from rich.table import Table

from ucl_dist.evaluation.metrics import mean
from ucl_dist.runtime.console import console


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def headline(wanted: str, scores: dict[str, Any]) -> str:
    """The config's choice of protocol, unless the run leaves that undefined."""
    return next(name for name in (wanted, "all_classes", "within_task") if scores[name] is not None)


def protocol_line(results: dict[str, Any]) -> str:
    knn = results["knn"][results["headline"]]
    return f"kNN on the {results['split']} images, k={knn['k']}, temperature={knn['temperature']}"


def one_line(results: dict[str, Any]) -> str:
    knn = results["knn"][results["headline"]]
    protocol = f"{results['headline']} kNN, k={knn['k']}, {results['split']}"
    return f"{percent(knn['accuracy'])} (untrained {percent(knn['untrained'])}; {protocol})"


def evaluation_line(evaluation: dict[str, Any], untrained: dict[str, Any], wanted: str, k: int) -> str:
    name = headline(wanted, evaluation)
    before = percent(mean(untrained[name]))
    if evaluation is untrained:
        return f"Untrained: {name} kNN (k={k}) {before}"
    when = f"Step {evaluation['step']}" if evaluation["row"] is None else f"After task {evaluation['row']}"
    return f"{when}: {name} kNN (k={k}) {percent(mean(evaluation[name]))}, untrained {before}"


def show_results(results: dict[str, Any]) -> None:
    table = Table("protocol", box=box.SIMPLE_HEAD)
    for title in ("accuracy", "forgetting", "untrained"):
        table.add_column(title, justify="right")
    for name, knn in results["knn"].items():
        if knn is not None:
            figures = [percent(knn[key]) for key in ("accuracy", "forgetting", "untrained")]
            table.add_row(name, *figures, style="bold" if name == results["headline"] else None)
    for name, probe in results.get("probes", {}).items():
        table.add_row(name, percent(probe["accuracy"]), "-", percent(probe["untrained"]))
    console.print(table)
    console.print(f"In percent. {protocol_line(results)}.")
