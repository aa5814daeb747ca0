"""report.html: one file, with no script and nothing to fetch."""

import base64
import io
from collections.abc import Iterable, Iterator
from html import escape

from matplotlib.figure import Figure

from ucl_dist.evaluation.metrics import mean
from ucl_dist.evaluation.records import Evaluation, Keys, Results, figure_of, protocols_of, row_of, summaries
from ucl_dist.experiments import lineage
from ucl_dist.experiments.identity import ENCODING, FINGERPRINT, benchmark_name
from ucl_dist.experiments.runs import Run
from ucl_dist.reporting import figures
from ucl_dist.reporting.summary import (
    DRIFT,
    NEEDS_LABELS,
    alarm_line,
    percent,
    protocol_lines,
    remarks,
    short_words,
    task_table,
)
from ucl_dist.runtime.console import printable
from ucl_dist.runtime.storage import read_text, write_text

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; max-width: 920px; margin: 2em auto; padding: 0 1em; }
h1 { margin-bottom: 0; overflow-wrap: anywhere; } h2 { margin: 1.6em 0 0; font-size: 1.15em; }
p { margin: .3em 0 .6em; color: #556; overflow-wrap: anywhere; } img { width: 100%; }
p.headline { font-size: 1.25em; color: inherit; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25em 1.2em .25em 0; text-align: left; border-bottom: 1px solid #dde; }
td:not(:last-child) { white-space: nowrap; }
pre { background: #f5f6f8; padding: 1em; overflow-x: auto; }
"""
LINES = 20_000  # of the log, at most, are read for the curves
SCORES = ("accuracy", "untrained", "forgetting", "backward_transfer", "forward_transfer", "average_accuracy")


def write_report(run: Run, results: Results) -> None:
    """Write the page of a finished run."""
    counts = f"{results['steps']:,} steps, {results['crops']:,} crops, {results['precision']}"
    backward = (
        ""
        if results["backward_crops"] is None
        else f" {results['backward_crops']:,} crops went through a backward pass."
    )
    alarms = [alarm_line(results["tasks"][-1])] if results["alarm"] else []
    with figures.style():
        body = [
            *([_headline(results)] if results["headline"] else []),
            *map(_strong, alarms),
            _text(f"{run.path.name}: {counts}.{backward}"),
            *(_scores(results) if results["headline"] else [_text(f"{NEEDS_LABELS} {DRIFT}")]),
            *(_text(remark) for remark in remarks(results) if remark not in alarms),
            "<h2>After each task</h2>",
            _table(*task_table(results)),
            *_score_plots(results),
            *_step_plots(results["evaluations"], run.metrics(every=1 + results["steps"] // LINES)),
            *_state_plots(results),
        ]
    _write(run, body, results["scoring"], results["classes"])


def write_progress(run: Run, evaluations: list[Evaluation], state: str) -> None:
    """Write the page of a run that has not finished, with the evaluations that it has had."""
    last = run.last_line() or {"step": 0, "progress": 0}
    baseline = "pretrained" if run.identity().is_pretrained else "untrained"
    body = [
        _text(f"{run.path.name}: {last['step']:,} steps, {last['progress']:.0%} of its stream."),
        _strong(f"This run has not finished: it {'has' if state != 'running' else 'is'} {state}."),
        *([_strong(f"Alarm: {read_text(run.alarm)}.")] if run.alarm.exists() else []),
        *([f"<pre>{escape(read_text(run.error))}</pre>"] if run.error.exists() else []),
    ]
    protocols = protocols_of(evaluations[0]) if evaluations else []
    with figures.style():
        if protocols:
            rows = [
                [f"{one['step']:,}", *(percent(mean(row_of(one, name) or [])) for name in protocols)]
                for one in evaluations
            ]
            body += [
                "<h2>Accuracy so far</h2>",
                _text(f"In percent. The first row is the {baseline} encoder."),
            ]
            body += [
                _table(["step", *protocols], rows),
                *([_accuracy_plot(evaluations, baseline)] if len(rows) > 1 else []),
            ]
        body += _step_plots(evaluations, run.metrics(every=1 + last["step"] // LINES))
    _write(run, body, run.record()["scoring"], [])


def _write(run: Run, sections: list[str], scoring: Keys, classes: list[str]) -> None:
    record = run.record()
    identity = record["identity"]
    title = f"{identity.method} on {benchmark_name(identity)}, seed {identity['seed']}"
    starts = [
        [
            start["time"],
            f"{start['processes']} x {start['device']}",
            start["commit"] or "unknown",
            ", ".join(f"{name} {version}" for name, version in start["versions"].items()),
        ]
        for start in record["starts"]
    ]
    body = [
        f"<h1>{escape(title)}</h1>",
        *sections,
        *([_text(f"This is a branch: it trained {lineage.in_words(identity)}.")] if identity.lineage else []),
        "<h2>Record</h2>",
        _text(f"Data fingerprint {scoring[FINGERPRINT]}, encoding {scoring[ENCODING]}."),
        _table(["started", "hardware", "commit", "versions"], starts),
        *([_details("Classes", "\n".join(classes))] if classes else []),
        _details("Config", read_text(run.path / "config.yaml")),
    ]
    head = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    page = [head, f"<title>{escape(title)}</title><style>{STYLE}</style>", *body, "</html>"]
    write_text(run.page, printable("\n".join(page)))


def _headline(results: Results) -> str:
    """State the accuracy under the run's own protocol, with the starting encoder's beside it."""
    name = results["headline"] or ""
    scores = summaries(results)[name]
    forgetting = "" if scores["forgetting"] is None else f" Forgetting is {scores['forgetting']:.2f} points."
    rest = (
        f" by {short_words(name, scores.get('k'))} on the {results['split']} images, "
        f"against {percent(scores['untrained'])}% {results['baseline']}.{forgetting}"
    )
    return f'<p class="headline"><strong>{percent(scores["accuracy"])}% accuracy</strong>{escape(rest)}</p>'


def _scores(results: Results) -> Iterator[str]:
    titles = [key.replace("_", " ").replace("untrained", results["baseline"]) for key in SCORES]
    rows = [[name, *(percent(figure_of(one, key)) for key in SCORES)] for name, one in summaries(results).items()]
    rows.sort(key=lambda row: row[0] != results["headline"])
    images = results["images"]
    yield _table(["protocol", *titles], rows)
    yield _text(
        f"In percent. {protocol_lines(results)}; {images['bank']:,} images in the bank "
        f"and {images['test']:,} scored. all_classes votes over every class, seen_classes over the classes "
        f"so far, within_task over the task's own. The headline is {results['headline']}."
    )


def _score_plots(results: Results) -> Iterator[str]:
    if results["headline"]:
        yield _plot(
            "Accuracy matrix",
            "Each row is the encoder after one task. Each matrix has its own colour scale.",
            figures.heat_maps(results),
        )
        yield _accuracy_plot(results["evaluations"], results["baseline"])


def _accuracy_plot(evaluations: list[Evaluation], baseline: str) -> str:
    curves = figures.score_curves(evaluations, protocols_of(evaluations[0]), baseline)
    return _plot("Accuracy along the stream", "Grey lines mark the ends of tasks.", curves)


def _step_plots(evaluations: list[Evaluation], lines: figures.Lines) -> Iterator[str]:
    terms = list(dict.fromkeys(key for line in lines for key in line if key.startswith("loss.")))
    series = {key.removeprefix("loss."): [line.get(key) for line in lines] for key in terms}
    if series:
        yield _plot(
            "Loss terms",
            "Weighted, so that they add up to the loss.",
            figures.step_curves(evaluations, lines, series),
        )
        steps = {
            "learning rate": [line.get("lr") for line in lines],
            "gradient norm": [line.get("gradient_norm") for line in lines],
            "crops a second": [line["crops"] / max(line["seconds"], 1e-6) for line in lines],
        }
        note = "The norm is of all trained weights, before any strategy changes it. Speeds leave out evaluation."
        yield _plot("Rate, gradient and throughput", note, figures.step_curves(evaluations, lines, steps))
    if any("gradient_cosine" in line for line in lines):
        cosines = {"cosine": [line.get("gradient_cosine") for line in lines]}
        note = "Between the backbone's gradients in consecutive steps. Near 0, they are uncorrelated."
        yield _plot("Gradient correlation", note, figures.step_curves(evaluations, lines, cosines))


def _state_plots(results: Results) -> Iterator[str]:
    if any(results["evaluations"][-1]["memory"]):
        yield _plot("Memory", "Its contents at each evaluation.", figures.memory_contents(results))
    if results["evaluations"][-1]["effective_rank"] is not None:
        note = "The effective rank of the scored images' features. It falls towards 1 when they collapse."
        yield _plot("Collapse", note, figures.rank_curve(results))


def _plot(title: str, note: str, figure: Figure) -> str:
    drawing = io.BytesIO()
    figure.savefig(drawing, format="svg", metadata={"Date": None, "Creator": None})
    source = base64.b64encode(drawing.getvalue()).decode()
    return f'<h2>{title}</h2>{_text(note)}<img alt="{title}" src="data:image/svg+xml;base64,{source}">'


def _text(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _strong(text: str) -> str:
    return f"<p><strong>{escape(text)}</strong></p>"


def _details(title: str, text: str) -> str:
    return f"<details><summary>{title}</summary><pre>{escape(text)}</pre></details>"


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    def row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return "<table>" + row(header, "th") + "".join(row(cells, "td") for cells in rows) + "</table>"
