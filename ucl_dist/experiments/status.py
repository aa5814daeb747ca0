"""A run's state as data, for `ucl-dist status --json` and for Python."""

from contextlib import suppress
from typing import Any

from ucl_dist.evaluation.records import summaries
from ucl_dist.experiments import outcomes
from ucl_dist.experiments.runs import ACCEPTED, Run
from ucl_dist.runtime.console import silently
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.locks import is_locked


def status_of(run: Run) -> dict[str, Any]:
    """Return a run's state. docs/continuing.md describes the entries."""
    run.record()  # which says so if this is no run at all
    status: dict[str, Any] = {
        "run": str(run.path),
        "state": run.state,
        "busy": is_locked(run.lock),
        "progress": 1 if run.finished else run.progress(),
        **dict.fromkeys(("alarm", "encoder", "protocol", "accuracy", "start")),
        "tasks": [],
        "last_update": outcomes.last(run),
    }
    if not run.finished:
        return status
    results = run.results()
    with silently(), suppress(UserError):  # there is none if all are under alarms
        status["encoder"] = run.encoder_name(ACCEPTED)
    if results["headline"]:
        summary = summaries(results)[results["headline"]]
        status.update(protocol=results["headline"], accuracy=summary["accuracy"], start=summary["untrained"])
    for number, task in enumerate(results["tasks"]):
        outcome = outcomes.of_task(results, number)
        status["tasks"].append(
            {"name": task["name"], "accuracy": task["accuracy"], "outcome": outcome.kind, "reason": outcome.reason}
        )
    return {**status, "alarm": results["alarm"]}
