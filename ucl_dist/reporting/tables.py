"""Groups of runs as a table: for the console, Markdown, CSV or LaTeX."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from itertools import groupby

from rich import box
from rich.table import Table

from ucl_dist.reporting.comparison import Group
from ucl_dist.reporting.summary import percent
from ucl_dist.runtime.console import console

MAIN = ("accuracy", "forgetting", "untrained")
MORE = ("backward_transfer", "forward_transfer", "average_accuracy")
LEGEND = "Percent: mean ± sample deviation over seeds."
LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "\n": " "},
}


def _keys(more: bool) -> tuple[str, ...]:
    return MAIN + MORE if more else MAIN


def _titles(groups: Sequence[Group], more: bool) -> list[str]:
    published = ["published"] if any(group.published for group in groups) else []
    return ["seeds", *(key.replace("_", " ") for key in _keys(more)), *published]


def _cells(group: Group, titles: list[str], more: bool) -> list[str]:
    cells = [f"{len(group.scores)}" + (f" (+{group.unfinished} unfinished)" if group.unfinished else "")]
    for centre, spread in map(group.spread, _keys(more)):
        cells.append(percent(centre) + ("" if spread is None else f" ± {spread:.2f}"))
    if "published" in titles:
        figure = group.published
        cells.append(f"{percent(figure.accuracy)} ({percent(figure.forgetting)})" if figure else "-")
    return cells


def _benchmarks(groups: Sequence[Group]) -> dict[str, list[Group]]:
    return {name: list(same) for name, same in groupby(groups, lambda group: group.benchmark)}


def _notes(groups: Sequence[Group]) -> list[str]:
    """The protocol of every figure, and the source of every published one."""
    notes = []
    for benchmark, same in _benchmarks(groups).items():
        protocols = dict.fromkeys(group.protocol for group in same if group.protocol)
        for protocol in protocols:
            methods = ", ".join(group.method for group in same if group.protocol == protocol)
            notes.append(f"{benchmark}{f', {methods}' if len(protocols) > 1 else ''}: {protocol}.")
    for note in dict.fromkeys(group.published.note for group in groups if group.published):
        methods = ", ".join(dict.fromkeys(g.method for g in groups if g.published and g.published.note == note))
        notes.append(f"Published accuracy (forgetting) for {methods}: {note}.")
    return [LEGEND, *notes]


def show_table(groups: Sequence[Group], more: bool) -> None:
    if not console.is_terminal:
        console.width = 240  # a file or a pipe has no edge to fold at
    for benchmark, same in _benchmarks(groups).items():
        titles = _titles(same, more)
        table = Table(box=box.SIMPLE_HEAD)
        table.add_column("method", overflow="fold")
        for title in titles:
            table.add_column(title, justify="right", overflow="fold")
        for group in same:
            table.add_row(group.method, *_cells(group, titles, more))
        console.print(benchmark, style="bold")
        console.print(table)
    console.print("\n".join(_notes(groups)))


def _side_by_side(groups: Sequence[Group], more: bool) -> tuple[dict[str, list[str]], list[list[str]]]:
    """As in Cheng et al.'s Table 1: each benchmark's column titles, and a row for each method."""
    titles = {name: _titles(same, more) for name, same in _benchmarks(groups).items()}
    cells = {(group.method, group.benchmark): _cells(group, titles[group.benchmark], more) for group in groups}
    return titles, [
        [method, *(cell for name in titles for cell in cells.get((method, name), [""] * len(titles[name])))]
        for method in sorted({group.method for group in groups})
    ]


def markdown(groups: Sequence[Group], more: bool) -> str:
    def text(cell: str) -> str:
        # An underscore inside a word is not emphasis.
        return re.sub(r"([\\`*\[\]<>|&$~#]|(?<!\w)_|_(?!\w))", r"\\\1", cell).replace("\n", " ")

    titles, rows = _side_by_side(groups, more)
    header = [
        "method",
        *(f"{name}: {title}" if i == 0 else title for name in titles for i, title in enumerate(titles[name])),
    ]
    lines = ["| " + " | ".join(map(text, row)) + " |" for row in (header, *rows)]
    lines.insert(1, "|---|" + "--:|" * (len(header) - 1))
    return "\n".join([*lines, "", *map(text, _notes(groups))]) + "\n"


def latex(groups: Sequence[Group], more: bool) -> str:
    """Needs the booktabs package."""

    def text(cell: str) -> str:
        return cell.translate(str.maketrans(LATEX))

    titles, rows = _side_by_side(groups, more)
    columns = [title for names in titles.values() for title in names]
    spans = [rf"\multicolumn{{{len(names)}}}{{c}}{{{text(name)}}}" for name, names in titles.items()]
    lines = [r"\begin{table}", r"\centering", rf"\begin{{tabular}}{{l{'r' * len(columns)}}}", r"\toprule"]
    lines += [" & ".join(["", *spans]) + r" \\", " & ".join(["method", *columns]) + r" \\", r"\midrule"]
    lines += [" & ".join(map(text, row)) + r" \\" for row in rows]
    lines += [
        r"\bottomrule",
        r"\end{tabular}",
        rf"\caption{{{text(' '.join(_notes(groups)))}}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def comma_separated(groups: Sequence[Group], more: bool) -> str:
    """One row for each group, with every score unrounded."""

    def text(cell: str) -> str:
        return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell  # no formula

    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    scores = [f"{key}{suffix}" for key in MAIN + MORE for suffix in ("", "_std")]
    published = ["published_accuracy", "published_forgetting", "published_note"]
    writer.writerow(["benchmark", "method", "protocol", "seeds", "unfinished", *scores, *published])
    for group in groups:
        names = map(text, (group.benchmark, group.method, group.protocol))
        figure = group.published
        values = [value for key in MAIN + MORE for value in group.spread(key)]
        paper = [figure.accuracy, figure.forgetting, figure.note] if figure else [None] * 3
        writer.writerow([*names, len(group.scores), group.unfinished, *values, *paper])
    return output.getvalue()


FORMATS: dict[str, Callable[[Sequence[Group], bool], str]] = {
    "markdown": markdown,
    "csv": comma_separated,
    "latex": latex,
}
