"""Groups of runs as a table. The console and CSV have the presets' names; Markdown and LaTeX the published ones."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.text import Text

from ucl_dist.reporting.contents import (
    MAIN,
    MORE,
    SO_FAR,
    Cell,
    Options,
    column,
    columns_of,
    notes_on,
    remarks_on,
    title_of,
)
from ucl_dist.reporting.groups import Group, by_benchmark
from ucl_dist.reporting.published_names import in_published_words
from ucl_dist.runtime.console import console, printable

LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "\n": " "},
    **{"*": "{*}", "`": "'"},
}
NARROW = 4  # columns of figures that fit one column of a paper


def show_table(groups: Sequence[Group], options: Options) -> None:
    for rows in by_benchmark(groups):
        columns = {key: column(key, rows) for key in columns_of(rows, options)}
        # What all rows share is said once, which leaves a terminal's width to the names.
        constant = [key for key in columns if key.startswith(("seeds", "untrained")) and len(set(columns[key])) == 1]
        shared = ", ".join(f"{title_of(key, rows)} {columns.pop(key)[0].text}" for key in constant)
        console.print(Text.assemble((printable(rows[0].benchmark), "bold"), shared and f": {shared}"))
        names = ["method", *(printable(row.with_alarms(row.label)) for row in rows)]
        console.print(
            _aligned(names, [[Cell(printable(title_of(key, rows))), *cells] for key, cells in columns.items()])
        )
    console.print(printable("\n".join(notes_on(groups, options, for_paper=False)).replace("; ", ";\n  ")))


def _aligned(names: list[str], columns: list[list[Cell]]) -> Text:
    """Lay out a header and its rows. A name that a terminal has no room for gets a line above its figures."""
    widths = [2 + max(len(cell.text) for cell in cells) for cells in columns]
    room = max(map(cell_len, names))
    if console.is_terminal:
        room = max(len(names[0]), min(room, console.width - sum(widths)))
    text = Text()
    for number, (name, *cells) in enumerate(zip(names, *columns, strict=True)):
        spare = room - cell_len(name)
        text.append(name + (" " * spare if spare >= 0 else "\n" + " " * room))
        for cell, width in zip(cells, widths, strict=True):
            text.append(cell.text.rjust(width), "bold" if cell.is_bold else None)
        text.append("\n" if number else "\n" + "─" * (room + sum(widths)) + "\n")
    return text


@dataclass(frozen=True)
class SideBySide:
    """As in Cheng et al.'s Table 1."""

    headings: list[tuple[str, list[str]]]  # each benchmark, and the titles of its columns
    rows: list[list[Cell]]  # each begins with a method
    notes: list[str]


def _side_by_side(groups: Sequence[Group], options: Options, with_seeds: bool) -> SideBySide:
    """Put the benchmarks side by side. Without `with_seeds`, a count that all rows share goes into the notes."""
    counts = {cell.text for cell in column("seeds", groups)}
    is_shared = not with_seeds and len(counts) == 1 and not any(group.unfinished for group in groups)
    in_order = sorted(groups, key=lambda group: (group.place, group.sort_key))
    lines = {group.title: [Cell(group.title)] for group in in_order}
    headings = []
    for rows in by_benchmark(groups):
        keys = [key for key in columns_of(rows, options) if key != "seeds" or not is_shared]
        headings.append((rows[0].benchmark_title, [title_of(key, rows) for key in keys]))
        cells = {row.title: own for row, *own in zip(rows, *(column(key, rows) for key in keys), strict=True)}
        for row in rows:
            cell = cells[row.title][keys.index("accuracy")]
            cells[row.title][keys.index("accuracy")] = cell._replace(text=row.with_alarms(cell.text))
        for title, line in lines.items():
            line += cells.get(title, [Cell("")] * len(keys))
    notes = [*map(in_published_words, notes_on(groups, options, for_paper=True))]
    if is_shared:
        [count] = counts
        notes[0] = "Percent, of one seed." if count == "1" else notes[0].replace("over seeds", f"over {count} seeds")
    return SideBySide(headings, list(lines.values()), notes)


def markdown(groups: Sequence[Group], options: Options) -> str:
    def text(words: str) -> str:
        # An underscore inside a word is not emphasis.
        return re.sub(r"([\\`*\[\]<>|&$~#]|(?<!\w)_|_(?!\w))", r"\\\1", words).replace("\n", " ")

    def line(cells: list[Cell]) -> str:
        return "| " + " | ".join(f"**{text(one.text)}**" if one.is_bold else text(one.text) for one in cells) + " |"

    table = _side_by_side(groups, options, with_seeds=True)
    header = [Cell("method")]
    for benchmark, (first, *others) in table.headings:
        header += map(Cell, [f"{benchmark}: {first}", *others])
    rule = "|---|" + "--:|" * (len(header) - 1)
    return printable("\n".join([line(header), rule, *map(line, table.rows), "", *map(text, table.notes)])) + "\n"


def latex(groups: Sequence[Group], options: Options) -> str:
    """Return a table that needs booktabs. With graphicx, a table that is too wide shrinks to fit."""

    def text(words: str) -> str:
        return printable(words).translate(str.maketrans(LATEX))

    def figure(cell: Cell) -> str:
        body = re.sub(r" (\$\\pm\$ [\d.]+)", r" {\\scriptsize \1}", text(cell.text))
        body = "--" if body == "-" else re.sub(r"^-(?=\d)", "$-$", body)
        return rf"\textbf{{{body}}}" if cell.is_bold else body

    def stacked(title: str) -> str:
        lines = text(title[:1].upper() + title[1:]).rsplit(" ", 1)
        return lines[0] if len(lines) == 1 else r"\begin{tabular}[b]{@{}r@{}}" + r"\\".join(lines) + r"\end{tabular}"

    def line(cells: list[str]) -> str:
        return " & ".join(cells) + r" \\"

    table = _side_by_side(groups, options, with_seeds=False)
    spans = []
    rules = []
    titles: list[str] = []
    for benchmark, own in table.headings:
        spans.append(rf"\multicolumn{{{len(own)}}}{{c}}{{{text(benchmark)}}}")
        rules.append(rf"\cmidrule(lr){{{len(titles) + 2}-{len(titles) + 1 + len(own)}}}")
        titles += map(stacked, own)
    kind = "table" if len(titles) <= NARROW else "table*"
    lines = [
        rf"\begin{{{kind}}}",
        r"\centering\small",
        r"\providecommand{\resizebox}[3]{#3}\providecommand{\fitted}{\ifdim\width>\linewidth\linewidth\else\width\fi}",
        rf"\resizebox{{\fitted}}{{!}}{{\begin{{tabular}}{{l{'r' * len(titles)}}}",
        r"\toprule",
        line(["", *spans]),
        " ".join(rules),
        line(["Method", *titles]),
        r"\midrule",
        *(line([text(name.text), *map(figure, cells)]) for name, *cells in table.rows),
        r"\bottomrule",
        r"\end{tabular}}",
        rf"\caption{{{text(' '.join(table.notes))}}}",
        rf"\label{{{options.label}}}",
        rf"\end{{{kind}}}",
    ]
    return "\n".join(lines) + "\n"


def comma_separated(groups: Sequence[Group], options: Options) -> str:
    """Return one row for each group, with every score unrounded."""

    def text(cell: str) -> str:
        return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell  # no formula

    def spreads(group: Group, keys: Sequence[str]) -> dict[str, float | None]:
        return {name: value for key in keys for name, value in zip((key, f"{key}_std"), group.spread(key), strict=True)}

    def fields(group: Group) -> dict[str, object]:
        figure = group.published
        return {
            "benchmark": text(group.benchmark),
            "method": text(group.with_alarms(group.method)),
            "protocol": text(group.protocol),
            "seeds": len(group.results),
            "unfinished": group.unfinished,
            **spreads(group, MAIN + MORE),
            **{f"published_{key}": figure and getattr(figure, key) for key in ("accuracy", "forgetting", "note")},
            "baseline": group.baseline,
            "untrained_forgetting": group.spread("untrained_forgetting")[0],
            "alarm": text(group.alarms),
            "setting": text(group.setting),
            "notes": text("; ".join(remarks_on(group, MAIN + MORE)[1:])),
            **spreads(group, [SO_FAR, f"untrained_{SO_FAR}"]),
            "backward_crops": group.backward_crops,
            "title": text(group.title),
            "memory": group.memory,
        }

    output = io.StringIO()
    writer = csv.DictWriter(output, list(fields(groups[0])), lineterminator="\n")
    writer.writeheader()
    writer.writerows(map(fields, groups))
    return printable(output.getvalue())


FORMATS: dict[str, Callable[[Sequence[Group], Options], str]] = {
    "markdown": markdown,
    "csv": comma_separated,
    "latex": latex,
}
