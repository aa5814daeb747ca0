"""What each command does with its arguments."""

import logging
import os
import sys
from argparse import Namespace
from contextlib import redirect_stdout

from ucl_dist.runtime.console import console
from ucl_dist.runtime.errors import RunError, UserError
from ucl_dist.runtime.processes import spawn

log = logging.getLogger(__name__)


def _spawned(options: Namespace) -> int:
    return spawn(options.procs, [*options.arguments, "--procs", "1"])


def train(options: Namespace) -> int:
    from ucl_dist.experiments.sweeps import expand

    console.quiet |= options.procs > 1  # the first rank will say the same
    sweep = expand(options.config, options.overrides, options.grid, options.seeds)
    if options.procs > 1:
        return _spawned(options)
    from ucl_dist.runtime.signals import Signals
    from ucl_dist.workflows import training

    failed = []
    signals = Signals()
    for number, planned in enumerate(sweep, start=1):
        if planned.label:
            log.info("\nRun %d of %d: %s", number, len(sweep), planned.label)
        try:
            training.train(planned.config, signals, own_process=True)
        except RunError as error:
            # One diverged run should not cost the rest of the night. Ranks, though, may now be out of step.
            if len(sweep) == 1 or signals.received or int(os.environ.get("WORLD_SIZE", 1)) > 1:
                raise
            log.warning("%s", error)
            failed.append((planned.label, error))
    if failed:
        kind = UserError if all(isinstance(error, UserError) for _, error in failed) else RunError
        raise kind("\n".join(["These runs failed:", *(f"  {label}: {error}" for label, error in failed)]))
    return 0


def submit(options: Namespace) -> int:
    from ucl_dist.cluster.resources import read_resources
    from ucl_dist.cluster.submit import submit
    from ucl_dist.experiments.sweeps import expand

    resources = read_resources(vars(options), options.site)
    sweep = expand(options.config, options.overrides, options.grid, options.seeds)
    local = [
        "ucl-dist",
        "train",
        *(word for name in options.config for word in ("-c", name)),
        *options.overrides,
    ]
    local += [word for axis in options.grid for word in ("--grid", *axis)]
    local += ["--seeds", *options.seeds] if options.seeds else []
    return submit(sweep, resources, local, options.dry_run, options.wait)


def plan(options: Namespace) -> None:
    from ucl_dist.cluster.resources import read_resources
    from ucl_dist.experiments.sweeps import expand

    resources = read_resources(vars(options), options.site)
    with redirect_stdout(sys.stderr):
        sweep = expand(options.config, options.overrides, options.grid, options.seeds)
    from ucl_dist.workflows.planning import costs, showing, speeds

    with redirect_stdout(sys.stderr):  # so that messages stay out of the JSON
        hardware = costs.Hardware.asked_for(resources.nodes, resources.gpus_per_node, options.gpu_memory, options.gpu)
        planner = costs.Planner(hardware, speeds.known(sweep, options.benchmark))
        plans = planner.plan(sweep, detailed=True)
    print(showing.as_json(plans, hardware) if options.json else showing.as_text(plans, hardware))


def status(options: Namespace) -> None:
    from ucl_dist.cluster.status import show_status

    show_status(options.runs)


def report(options: Namespace) -> None:
    from ucl_dist.experiments.runs import find_runs
    from ucl_dist.reporting.comparison import compare
    from ucl_dist.reporting.tables import FORMATS, show_table

    if options.plots and options.plots.suffix.lower() != ".pdf":
        raise UserError(f"--plots writes a PDF, so end the name in .pdf, not {options.plots}.")
    with redirect_stdout(sys.stderr):  # so that messages stay out of a table that is sent to a file
        groups = compare(find_runs(options.runs), options.protocol, options.on)
        if options.plots:
            from ucl_dist.reporting.figures import write_comparison

            write_comparison(groups, options.plots)
            log.info("Wrote %s", options.plots)
    if options.format == "table":
        show_table(groups, options.transfer)
    else:
        print(FORMATS[options.format](groups, options.transfer), end="")


def evaluate(options: Namespace) -> int | None:
    if options.procs > 1:
        return _spawned(options)
    from ucl_dist.workflows.rescore import rescore

    rescore(
        options.run,
        options.task,
        options.on,
        options.overrides,
        options.plugin,
        options.linear,
        options.cluster,
    )
    return None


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
    )
    return None


def build(options: Namespace) -> None:
    from ucl_dist.data.shards.build import prepare
    from ucl_dist.experiments.loading import load_config

    data = load_config(options.config, options.overrides).data
    prepared = prepare(data if data.loader != "auto" else data.model_copy(update={"loader": "ffcv"}))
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
    from ucl_dist.experiments.loading import accept, resolve
    from ucl_dist.experiments.showing import with_sources

    if options.config:
        with redirect_stdout(sys.stderr):  # so that messages stay out of the YAML
            resolved = resolve(options.config, options.overrides)
            accept([resolved])
        print(with_sources(resolved), end="")
        return
    for section in ("benchmarks", "methods", "sizes"):
        console.print(section, style="bold")
        for name in (name for name in PRESETS if kind(name) == section):
            console.print(f"  {name:<20}{summary(name)}")
