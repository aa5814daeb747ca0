"""When a run's page is written. No result depends on it, so a page that fails is only a warning."""

import logging

from ucl_dist.evaluation.records import Evaluation
from ucl_dist.experiments import migrations
from ucl_dist.experiments.runs import Run

log = logging.getLogger(__name__)


def write_page(run: Run, evaluations: list[Evaluation] | None = None) -> None:
    """An unfinished run's own process gives its `evaluations`. For any other, they are the last checkpoint's."""
    from ucl_dist.reporting import html

    try:
        if run.finished:
            html.write_report(run, run.results())
        elif evaluations is None:
            html.write_progress(run, _saved_evaluations(run), run.state.replace("unknown", "stopped"))
        else:
            html.write_progress(run, evaluations, "failed" if run.error.exists() else "stopped")
    except Exception as error:
        log.warning("%s could not be written: %r", run.page, error)
    else:
        log.info("Report: %s", run.page)


def _saved_evaluations(run: Run) -> list[Evaluation]:
    state = run.checkpoints.newest_state()
    return migrations.position(state, run.record())["evaluations"] if state else []
