"""Write the tables of docs/reproducing.md from the rows, and count the arithmetic of any row that has no cost yet."""

import argparse
import json
import re
from pathlib import Path

from ucl_dist.data.samples import select
from ucl_dist.data.shards.size_estimate import of_public
from ucl_dist.engine.dry_run import DryRun
from ucl_dist.engine.learner import Learner
from ucl_dist.experiments.loading import resolve
from ucl_dist.experiments.registry import Registry
from ucl_dist.reporting.published import Row, rows, tables
from ucl_dist.workflows.evaluate import backbone_config
from ucl_dist.workflows.planning import evaluations
from ucl_dist.workflows.planning.row_costs import PETAFLOP
from ucl_dist.workflows.reproduce import Reproduction, mean_and_deviation

PAGE = Path(__file__).parent.parent / "docs" / "reproducing.md"
TABLE = re.compile(r"(<!-- table (\w+) -->\n)(?:\|.*\n)*")


def petaflop(row: Row) -> float:
    """Count the arithmetic of one seed: its steps, and the images that its scoring encodes."""
    registry = Registry(())
    if not row.table.trains:
        config = backbone_config(row.presets, Reproduction(row.name).request())
        image = evaluations.image_cost(Learner(config, registry, 2, 1).encoder, config.data.size, 1, "fp32")
        return sum(row.column.images.values()) * image.flops / 1e15
    config = resolve(row.presets, row.keys).config
    manifest = of_public(config.data).manifest
    dry_run = DryRun(config, registry, manifest, "cpu", "fp32")
    steps, crops = dry_run.totals()
    step = dry_run.step_cost(1, None)
    images = evaluations.images_encoded(dry_run, steps)
    if row.scoring or row.column.scored_on:  # of the starting encoder and of the last
        scored = resolve(row.presets, [*row.keys, *row.scoring]).config
        samples = select(manifest, scored)
        options = [protocol.options for protocol in registry.protocols(scored).values()]
        passes = 1 + sum(getattr(one, "views", 0) + getattr(one, "epochs", 0) for one in options)
        images += 2 * passes * (len(samples.bank) + len(samples.test))
    image = evaluations.image_cost(dry_run.learner.encoder, config.data.size, 1, "fp32")
    return (crops / step.crops * step.flops + images * image.flops) / 1e15


def cell(row: Row | None) -> str:
    if row is None:
        return ""
    ours = f"**{mean_and_deviation(row.measured.accuracies)}**" if row.measured else None
    return ", ".join(filter(None, [row.figure, ours]))


def table_of(paper: str) -> str:
    table = tables()[paper]
    cells = {(row.method, row.dataset): row for row in rows().values() if row.paper == paper}
    lines = [[f"`{paper}_`", *(f"`{name}`" for name in table.datasets)], ["---", *["--:"] * len(table.datasets)]]
    for method in table.methods:
        lines.append([f"`{method.replace('+', '_')}`", *(cell(cells.get((method, one))) for one in table.datasets)])
    return "".join(f"|{'|'.join(line)}|\n" for line in lines)


def with_tables(page: str) -> str:
    """Fill in the table that follows each `<!-- table PAPER -->`."""
    return TABLE.sub(lambda found: found[1] + table_of(found[2]), page)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recounted", nargs="*", metavar="NAME", help="rows whose settings have changed")
    recounted = parser.parse_args().recounted
    known = {name: cost for name, cost in json.loads(PETAFLOP.read_text()).items() if name not in recounted}
    costs = {name: known.get(name) or float(f"{petaflop(row):.3g}") for name, row in rows().items()}
    PETAFLOP.write_text(json.dumps(costs, indent=2) + "\n")
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
