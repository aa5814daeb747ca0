"""What each command does with its arguments."""

import logging
import sys
from argparse import Namespace
from contextlib import nullcontext, redirect_stdout
from functools import partial
from typing import TYPE_CHECKING

from ucl_dist.runtime.console import console, silently
from ucl_dist.runtime.errors import RunError, UserError
from ucl_dist.runtime.processes import spawn

if TYPE_CHECKING:
    from ucl_dist.experiments.grid import Planned
    from ucl_dist.experiments.identity import Identity
    from ucl_dist.workflows.evaluate import Request
    from ucl_dist.workflows.reproduce import Reproduction
    from ucl_dist.workflows.tune import Tuning

log = logging.getLogger(__name__)


def _spawned(options: Namespace) -> int:
    return spawn(options.procs, [*options.arguments, "--procs", "1"])


def _cells(options: Namespace) -> "list[Planned]":
    from ucl_dist.experiments.grid import Branches, expand

    branches = Branches(options.parents, options.task)
    return expand(options.config, options.overrides, options.grid, options.seeds, branches, options.plugin)


def train(options: Namespace) -> int | None:
    # With --jobs, the sweep's own process speaks for its cells. With only --procs, the first rank speaks.
    is_said_elsewhere = options.cell is not None if options.jobs > 1 else options.procs > 1
    with silently() if is_said_elsewhere else nullcontext():
        cells = _cells(options)
    if len(cells) > 1:
        return _run_sweep(cells, options)
    if options.procs > 1:
        return _spawned(options)
    from ucl_dist.experiments.outcomes import REJECTED, STATUS
    from ucl_dist.workflows import training

    run = training.train(cells[0].config, own_process=True)
    results = run.results() if run.finished else None
    return STATUS[REJECTED] if results and results["alarm"] and not results["labelled"] else None


def check(options: Namespace) -> int:
    from ucl_dist.workflows.check import check, report, small_config

    return 0 if report(check(small_config(options.config, options.overrides, options.plugin))) else 1


def reproduce(options: Namespace) -> int | None:
    from ucl_dist.reporting.published import rows

    listed = [row for row in rows().values() if options.row in (None, row.paper)]
    if listed:
        from ucl_dist.workflows.planning.row_costs import show_rows

        show_rows(listed, options.overrides)
    elif options.procs > 1:
        return _spawned(options)
    else:
        _reproduction(options).run(options.seeds)
    return None


def _reproduction(options: Namespace) -> "Reproduction":
    from ucl_dist.reporting.published import row_named
    from ucl_dist.workflows.reproduce import Reproduction

    if any(getattr(options, name, None) for name in ("config", "grid", "parents", "plugin")):
        raise UserError(f"{options.row} has its config already. Leave out -c, --grid, --from and --plugin.")
    return Reproduction(row_named(options.row).name, options.overrides)


def tune(options: Namespace) -> int | None:
    from ucl_dist.workflows.tune import winners

    with silently() if options.cell is not None else nullcontext():
        cells = winners(_tuning(options), _queued(), record=options.cell is None)
    return _run_sweep(cells, options)


def _queued() -> "list[Identity]":
    """Return the experiments of the jobs from this folder that Slurm still has."""
    from ucl_dist.cluster.queue import Queue, submitted
    from ucl_dist.experiments.identity import Identity

    queue = Queue()
    return [Identity(ticket.experiment) for ticket in submitted() if ticket.experiment and queue.is_active(ticket)]


def _tuning(options: Namespace) -> "Tuning":
    from ucl_dist.workflows.tune import Tuning

    protocol = next(iter(options.protocol), None) if isinstance(options.protocol, list) else options.protocol
    choosing = options.tuned, options.out, protocol, options.apart
    return Tuning(*choosing, list(dict.fromkeys(options.seeds)), options.overrides, options.plugin)


def _run_sweep(cells: "list[Planned]", options: Namespace) -> int | None:
    from ucl_dist.workflows.sweep import Sweep

    sweep = Sweep(cells)
    if options.cell is not None and options.procs > 1:
        return _spawned(options)
    if options.cell is not None:
        sweep.train(options.cell)
    elif options.jobs > 1:
        sweep.run_side_by_side(options.jobs, options.procs, lambda number: [*options.arguments, "--cell", str(number)])
    else:
        sweep.run(sweep.train if options.procs == 1 else partial(_spawn_cell, options))
    return None


def _spawn_cell(options: Namespace, number: int) -> None:
    """Train one cell in ranks of its own, which its failure takes with it."""
    received: list[int] = []
    status = spawn(options.procs, [*options.arguments, "--procs", "1", "--cell", str(number)], received)
    if status or received:
        error = RunError("The sweep has stopped." if received else f"Its ranks ended with status {status}.")
        error.status = 128 + received[0] if received else status
        raise error


def continue_(options: Namespace) -> int | None:
    if options.procs > 1:
        return _spawned(options)
    from ucl_dist.workflows.continuing import Continuation, continue_run

    asked = Continuation(options.overrides, options.plugin, options.config, options.after)
    return continue_run(options.run, asked, own_process=True).status


def forget(options: Namespace) -> None:
    from ucl_dist.experiments.runs import Run
    from ucl_dist.workflows.forget import forget

    forget(Run(options.run), options.files)


def convert(options: Namespace) -> None:
    from ucl_dist.workflows.convert import convert

    convert(options.run, options.embeddings, options.out, options.task, options.plugin)


def embed(options: Namespace) -> int | None:
    if options.procs > 1:
        return _spawned(options)
    from ucl_dist.workflows.embedding import embed

    embed(
        options.run, options.images, options.out, options.task, options.overrides, options.plugin, space=options.space
    )
    return None


def submit(options: Namespace) -> int:
    from ucl_dist.cluster.resources import read_resources
    from ucl_dist.cluster.submit import submit, submit_row, submit_to_continue, submit_to_score
    from ucl_dist.workflows.continuing import Continuation

    resources = read_resources(vars(options), options.site)
    _check_what_goes_together(options)
    if options.row:
        return submit_row(_reproduction(options), options.seeds, resources, options.dry_run, options.wait)
    if options.continued:
        asked = Continuation(options.overrides, options.plugin, options.config, options.task)
        return submit_to_continue(options.continued, asked, resources, options.dry_run, options.wait)
    if options.runs:
        return submit_to_score(options.runs, _request(options), resources, options.dry_run, options.wait)
    if options.tuned:
        from ucl_dist.workflows.tune import winners

        cells = winners(_tuning(options), _queued(), record=not options.dry_run)
        return submit(cells, resources, ["ucl-dist", "tune", str(options.tuned)], options.dry_run, options.wait)
    sweep = _cells(options)
    local = [
        "ucl-dist",
        "train",
        *(word for name in options.config for word in ("-c", name)),
        *options.overrides,
    ]
    local += [word for axis in options.grid for word in ("--grid", *axis)]
    local += [word for run in options.parents for word in ("--from", str(run), "--task", options.task)]
    local += [word for path in options.plugin for word in ("--plugin", str(path))]
    local += ["--seeds", *options.seeds] if options.seeds else []
    local += ["--jobs", str(resources.runs_per_gpu)] if resources.runs_per_gpu > 1 else []
    return submit(sweep, resources, local, options.dry_run, options.wait)


def _check_what_goes_together(options: Namespace) -> None:
    """Refuse the options of `submit` that its kind of work has no use for."""
    work = "--continue" if options.continued else "--eval" if options.runs else "--tune" if options.tuned else None
    if work and options.row:
        raise UserError(f"{work} takes no published figure's name, and {options.row} is no key=value.")
    has_presets = options.config and work != "--continue"
    if work and (has_presets or options.grid or options.parents or (options.seeds and work != "--tune")):
        raise UserError(f"{work} takes its config from the runs. Leave out -c, --from, --grid and --seeds.")
    if options.runs_per_gpu > 1 and work in ("--continue", "--eval"):
        raise UserError(f"--runs-per-gpu packs the runs of a sweep or of --tune, and does not go with {work}.")
    owners = dict.fromkeys(("on", "linear", "cassle", "cassle_lr", "cassle_epochs", "cluster"), ("--eval",))
    others = {"apart": ("--tune",), "out": ("--tune",), "protocol": ("--eval", "--tune")}
    for name, own in {**owners, **others, "task": ("--eval", "--continue", "--from")}.items():
        if getattr(options, name) and (work or ("--from" if options.parents else None)) not in own:
            raise UserError(f"--{name.replace('_', '-')} goes with {' or '.join(own)}.")


def plan(options: Namespace) -> None:
    from ucl_dist.cluster.resources import read_resources

    resources = read_resources(vars(options), options.site)
    with redirect_stdout(sys.stderr):
        sweep = _reproduction(options).cells(options.seeds) if options.row else _cells(options)
    from ucl_dist.workflows.planning import costs, formats, speeds

    with redirect_stdout(sys.stderr):  # so that messages stay out of the JSON
        hardware = costs.Hardware.asked_for(resources.nodes, resources.gpus_per_node, options.gpu_memory, options.gpu)
        hardware = hardware.shared(resources.runs_per_gpu, resources.cpus_per_task, sweep)
        planner = costs.Planner(hardware, speeds.known(sweep, options.benchmark))
        plans = planner.plan(sweep, detailed=True)
    print(formats.as_json(plans, hardware) if options.json else formats.as_text(plans, hardware))


def status(options: Namespace) -> None:
    from ucl_dist.cluster.status import show_status

    show_status(options.runs, options.json)


def report(options: Namespace) -> None:
    from ucl_dist.experiments.runs import find_runs
    from ucl_dist.reporting.comparison import compare
    from ucl_dist.reporting.contents import Options
    from ucl_dist.reporting.published_names import arranged
    from ucl_dist.reporting.tables import FORMATS, show_table

    if options.plots and options.plots.suffix.lower() != ".pdf":
        raise UserError(f"--plots writes a PDF, so end the name in .pdf, not {options.plots}.")
    with redirect_stdout(sys.stderr):  # so that messages stay out of a table that is sent to a file
        runs = find_runs(options.runs)
        groups = compare(runs, options.protocol, options.on)
        groups = arranged(groups, options.names) if options.names else groups
        if options.pages:
            from ucl_dist.workflows.run_page import write_page

            for run in runs:
                write_page(run)
        if options.plots:
            from ucl_dist.reporting.paper_figures import write_comparison

            write_comparison(groups, options.plots, options.against)
            log.info("Wrote %s", options.plots)
    style = Options(options.transfer, options.columns, options.label)
    if options.format == "table":
        show_table(groups, style)
    else:
        print(FORMATS[options.format](groups, style), end="")


def evaluate(options: Namespace) -> int | None:
    if options.runs and options.config:
        raise UserError("A run has its config already. Leave out -c.")
    if options.procs > 1:
        return _spawned(options)
    from ucl_dist.workflows.evaluate import rescore_all, score_backbone

    if options.runs:
        rescore_all(options.runs, _request(options))
    else:
        score_backbone(options.config, _request(options))
    return None


def _request(options: Namespace) -> "Request":
    from ucl_dist.workflows.evaluate import Request

    shorthands = {"linear": ["linear"], "cassle": ["cassle_linear"], "cluster": ["kmeans", "agglomerative", "spectral"]}
    protocols = [
        *options.protocol,
        *(name for flag, names in shorthands.items() if getattr(options, flag) for name in names),
    ]
    recipe = {"lr": options.cassle_lr, "epochs": options.cassle_epochs}
    keys = [f"eval.options.cassle_linear.{name}={value}" for name, value in recipe.items() if value]
    return Request(options.task or "last", options.on, [*options.overrides, *keys], options.plugin, protocols)


def export(options: Namespace) -> int | None:
    if options.procs > 1:
        return _spawned(options)
    from ucl_dist.workflows.export import export

    export(
        options.run,
        options.task,
        options.out,
        options.embeddings,
        options.on,
        options.overrides,
        options.plugin,
        options.onnx,
    )
    return None


def build(options: Namespace) -> None:
    from ucl_dist.data.shards.build import prepare, prune
    from ucl_dist.experiments.loading import load_config

    data = load_config(options.config, options.overrides).data
    prepared = prepare(data if data.loader != "auto" else data.model_copy(update={"loader": "ffcv"}))
    if options.prune:
        prune(prepared)
    shards = [entry.shard for entry in prepared.manifest.entries if entry.shard]
    images = sum(len(entry.labels) for entry in prepared.manifest.entries)
    size = sum(shard.size for shard in shards) / 2**20
    log.info("%s: %s images, %d shards, %.0f MiB.", prepared.folder, f"{images:,}", len(shards), size)


def download(options: Namespace) -> None:
    from ucl_dist.data.sources.layouts import read_catalog
    from ucl_dist.experiments.loading import load_config

    data = load_config(options.config, [*options.overrides, "data.download=true"]).data
    log.info("%s holds %d classes.", data.source, len(read_catalog(data).classes))


def preview(options: Namespace) -> None:
    from ucl_dist.experiments.loading import load_config

    config = load_config(options.config, options.overrides)
    from ucl_dist.workflows.preview import write_preview

    write_preview(config, options.out)
    log.info("Wrote %s", options.out)


def configs(options: Namespace) -> None:
    from ucl_dist.config.presets import PRESETS, kind, summary
    from ucl_dist.experiments.dump_config import with_sources
    from ucl_dist.experiments.loading import accept, resolve

    if options.config:
        with redirect_stdout(sys.stderr):  # so that messages stay out of the YAML
            resolved = resolve(options.config, options.overrides)
            accept([resolved])
        print(with_sources(resolved), end="")
        return
    for section in ("benchmarks", "methods", "sizes"):
        console.print(section, style="bold")
        for name in (name for name in PRESETS if kind(name) == section):
            console.print(f"  {name:<25}{summary(name)}")
