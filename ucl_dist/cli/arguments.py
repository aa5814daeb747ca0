"""The command line. Commands import what they need, so that help and mistakes are answered at once."""

import argparse
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

from ucl_dist import __version__
from ucl_dist.cli import commands
from ucl_dist.cluster.tasks import adopt_srun, meet
from ucl_dist.runtime.processes import as_rank

Parser = argparse.ArgumentParser
COLUMNS = ["seeds", "accuracy", "forgetting", "untrained", "seen_average_accuracy", "backward_transfer"]
COLUMNS += ["forward_transfer", "average_accuracy", "memory", "backward_crops", "published"]


def location(text: str) -> Path:
    """A shell leaves the ~ of `--out=~/x` as it is."""
    return Path(text).expanduser()


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def natural(text: str) -> int:
    return 0 if text == "0" else positive(text)


def gibibytes(text: str) -> float:
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", text) or float(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number of GiB, such as 24")
    return float(text)


def rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number above 0")
    return float(text)


def label(text: str) -> str:
    if not re.fullmatch(r"[\w:.-]+", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"'{text}' is not made of letters, digits and _ : . -")
    return text


def _overrides(parser: Parser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="config keys, applied last")


def _config(parser: Parser, required: bool = True) -> None:
    help_ = "a preset or a YAML file; repeat it to add more"
    parser.add_argument("-c", "--config", action="append", default=[], required=required, metavar="NAME", help=help_)
    _overrides(parser)


def _procs(parser: Parser) -> None:
    parser.add_argument("--procs", type=positive, default=1, metavar="N", help="processes on this machine")


def _seeds(parser: Parser, help_: str = "one run for each seed") -> None:
    parser.add_argument("--seeds", nargs="+", default=[], metavar="SEED", help=help_)


def _sweep(parser: Parser) -> None:
    _config(parser, required=False)  # the benchmark may be an axis
    _seeds(parser)
    parser.add_argument(
        "--grid",
        action="append",
        nargs="+",
        default=[],
        metavar="CHOICE",
        help="one axis of a sweep: presets and key=value, joined by + within a choice; repeat it for more axes",
    )


def _plugin(parser: Parser, help_: str = "a plug-in that the run has") -> None:
    parser.add_argument("--plugin", action="append", default=[], type=location, metavar="FILE", help=help_)


def _run(parser: Parser) -> None:
    parser.add_argument("run", type=location, help="a run's folder")


def _task(parser: Parser, default: str = "accepted") -> None:
    help_ = f"a task's number from 0 or its name; or accepted, last, best or untrained (default: {default})"
    parser.add_argument("--task", default=default, help=help_)
    _plugin(parser, "a plug-in with the run's backbone, or with a protocol")
    _overrides(parser)
    _procs(parser)


def _on(parser: Parser) -> None:
    parser.add_argument("--on", metavar="DATASET", help="another dataset: its name, or labelled images of your own")


def _cells(parser: Parser) -> None:
    _procs(parser)
    help_ = "runs of a sweep at a time, which share this machine's GPUs or cores"
    parser.add_argument("--jobs", type=positive, default=1, metavar="N", help=help_)
    parser.add_argument("--cell", type=natural, help=argparse.SUPPRESS)  # for the processes that a sweep starts


def _branch(
    parser: Parser, task: str = "with --from: the task at whose end to branch, by its number from 0 or its name"
) -> None:
    help_ = "branch from this run, with its keys and its whole state; repeat it for a branch from each of several"
    parser.add_argument("--from", dest="parents", action="append", default=[], type=location, metavar="RUN", help=help_)
    parser.add_argument("--task", help=task)


def _train(parser: Parser) -> None:
    _sweep(parser)
    _branch(parser)
    _plugin(parser, "a plug-in, as in the key `plugins`")
    _cells(parser)


def _reproduce(parser: Parser) -> None:
    parser.epilog = "Without a name, or with only a paper's, it lists the figures and what each costs on this machine."
    parser.add_argument("row", nargs="?", metavar="NAME", help="a published figure, such as mieb_dinov2_cifar10")
    _overrides(parser)
    _seeds(parser)
    _procs(parser)


def _check(parser: Parser) -> None:
    _config(parser)
    _plugin(parser, "a plug-in, as in the key `plugins`")


def _choosing(parser: Parser) -> None:
    add = parser.add_argument
    add("--apart", action="append", default=[], metavar="KEY", help="each value of this key is a method of its own")
    add("--out", type=location, metavar="FOLDER", help="for the test runs (default: tuned, in the sweep's folder)")


def _tune(parser: Parser) -> None:
    parser.add_argument("tuned", type=location, metavar="sweep", help="a folder of runs with data.validation")
    parser.add_argument("--protocol", metavar="NAME", help="to choose by (default: the headline)")
    _choosing(parser)
    _seeds(parser, "of the test runs (default: the sweep's)")
    _plugin(parser, "a plug-in that the sweep has")
    _overrides(parser)
    _cells(parser)


def _continue(parser: Parser) -> None:
    parser.epilog = (
        "It exits with 0 if an update was accepted, 3 if there is nothing new, 4 if it was rejected, 5 if the run is "
        "busy, and 2 for bad input. A run with a memory keeps those images' pixels, also when their files are deleted."
    )
    _run(parser)
    parser.add_argument("--from", dest="after", metavar="TASK", help="first undo all that followed this task")
    _plugin(parser)
    _config(parser, required=False)
    _procs(parser)


def _forget(parser: Parser) -> None:
    _run(parser)
    parser.add_argument("files", nargs="+", type=location, help="images, or folders of them")


def _convert(parser: Parser) -> None:
    _run(parser)
    add = parser.add_argument
    add("embeddings", type=location, help="what `ucl-dist embed` wrote")
    add("--out", type=location, required=True, metavar="FILE.npz")
    add("--task", default="accepted", help="the encoder whose space to convert into (default: accepted)")
    _plugin(parser)


def _embed(parser: Parser) -> None:
    _run(parser)
    parser.add_argument("images", type=location, help="a folder, a CSV or TSV of paths, tars or Parquet files")
    parser.add_argument("--out", type=location, required=True, metavar="FILE.npz")
    parser.add_argument("--as", dest="space", metavar="TASK", help="give the features in this earlier encoder's space")
    _task(parser)


def _build(parser: Parser) -> None:
    _config(parser)
    parser.add_argument("--prune", action="store_true", help="delete the shards of images that have left the dataset")


def _submit(parser: Parser) -> None:
    _job(parser)
    work = parser.add_mutually_exclusive_group()
    work.add_argument("--continue", dest="continued", type=location, metavar="RUN", help="as `ucl-dist continue`")
    work.add_argument("--tune", dest="tuned", type=location, metavar="SWEEP", help="as `ucl-dist tune`")
    work.add_argument("--eval", dest="runs", nargs="+", default=[], metavar="RUNS", help="as `ucl-dist eval`")
    _branch(parser, "with --from or --continue: the task at whose end to go on. With --eval: the encoder to score")
    _plugin(parser, "a plug-in that the runs have")
    _choosing(cast(Parser, parser.add_argument_group("with --tune")))
    _probes(cast(Parser, parser.add_argument_group("with --eval")))


def _job(parser: Parser) -> None:
    parser.add_argument("row", nargs="?", metavar="NAME", help="a published figure, as for `ucl-dist reproduce`")
    _sweep(parser)
    add = parser.add_argument
    add("--nodes", type=positive, help="default: 1")
    add(
        "--gpus-per-node",
        type=natural,
        help="one process each; 0 for a CPU job with one process a node (default: 1)",
    )
    add("--runs-per-gpu", type=positive, default=1, metavar="N", help="runs of a sweep that share a job and its GPU")
    add("--cpus-per-task", type=positive, help="for each process, or for all the runs that share a GPU (default: 8)")
    add("--mem", help="for each node, as in 64G; `site` asks for none (default: what a GPU job's runs need)")
    add("--time", help="the limit for one start, in any of Slurm's forms (default: 4:00:00)")
    for name in ("partition", "account", "qos", "constraint"):
        add(f"--{name}")
    add("--build-partition", help="for the job that builds shards, which needs no GPU (default: the same)")
    add(
        "--setup",
        action="append",
        metavar="LINE",
        help="a shell line to run first, such as 'module load cuda'",
    )
    add(
        "--sbatch",
        action="append",
        metavar="OPTION[=VALUE]",
        help="any other sbatch option, without its dashes",
    )
    add(
        "--site",
        type=location,
        help="a YAML file of defaults (default: $UCL_DIST_SITE or ~/.config/ucl-dist/slurm.yaml)",
    )
    add("--dry-run", action="store_true", help="print the job script and submit nothing")
    add("--wait", action="store_true", help="follow the job, and exit with its status")


def _plan(parser: Parser) -> None:
    parser.set_defaults(parents=[], task=None, plugin=[])
    _job(parser)
    add = parser.add_argument
    add("--gpu-memory", type=gibibytes, metavar="GIB", help="of one GPU (default: this machine's, or 80)")
    add("--gpu", metavar="NAME", help="take speeds only from this kind of GPU, as in A100 (default: this machine's)")
    add("--benchmark", type=location, metavar="FILE", help="what tools/bench.py wrote (default: gpu-check.json)")
    add("--json", action="store_true", help="print the plan as JSON")


def _status(parser: Parser) -> None:
    parser.add_argument("runs", nargs="*", type=location, help="runs, or folders of them (default: runs)")
    parser.add_argument("--json", action="store_true", help="print a list with an object for each run")


def _report(parser: Parser) -> None:
    parser.add_argument("runs", nargs="+", type=location, help="runs, or folders of them")
    parser.add_argument("--format", choices=["table", "markdown", "csv", "latex"], default="table")
    parser.add_argument("--protocol", metavar="NAME", help="default: the headline")
    parser.add_argument(
        "--transfer", action="store_true", help="add backward and forward transfer, and the stream average"
    )
    parser.add_argument("--on", metavar="DATASET", help="tabulate what `eval --on DATASET` measured")
    add = parser.add_argument
    add("--columns", nargs="+", default=[], choices=COLUMNS, metavar="NAME", help=f"only these: {', '.join(COLUMNS)}")
    add(
        "--names",
        type=location,
        metavar="FILE",
        help="lines of NAME: TITLE, which rename and order rows and benchmarks",
    )
    add("--label", type=label, default="tab:results", help="of a LaTeX table (default: tab:results)")
    add("--plots", type=location, metavar="FILE.pdf", help="also draw a figure for each benchmark")
    add("--against", choices=["tasks", "steps", "backward"], default="tasks", help="the x axis of its curves")
    add("--pages", action="store_true", help="also write each run's report.html, as far as the run has come")


def _probes(parser: Parser) -> None:
    _on(parser)
    add = parser.add_argument
    add("--protocol", action="append", default=[], metavar="NAME", help="also measure this, such as cka or few_labels")
    add("--linear", action="store_true", help="also fit the linear probe")
    add("--cassle", action="store_true", help="also train CaSSLe's probe, by SGD on augmented images")
    add("--cassle-lr", type=rate, metavar="RATE", help="its rate (default: theirs for the objective)")
    add("--cassle-epochs", type=positive, metavar="N", help="its epochs (default: 100)")
    add("--cluster", action="store_true", help="also measure SCALE's clustering accuracy")


def _eval(parser: Parser) -> None:
    parser.add_argument("runs", nargs="*", help="runs, or folders of them. Without any, set model.backbone and --on")
    parser.add_argument(
        "-c", "--config", action="append", default=[], metavar="NAME", help="without a run: a benchmark"
    )
    _task(parser, "last")
    _probes(parser)


def _export(parser: Parser) -> None:
    _run(parser)
    _on(parser)
    _task(parser)
    parser.add_argument("--out", type=location, metavar="FOLDER", help="default: export in the run's folder")
    parser.add_argument("--embeddings", action="store_true", help="also write the dataset's features")
    parser.add_argument("--onnx", action="store_true", help="also write backbone.onnx, checked against onnxruntime")


def _preview(parser: Parser) -> None:
    _config(parser)
    parser.add_argument("--out", type=location, default=Path("preview.png"), metavar="FILE.png")


def _configs(parser: Parser) -> None:
    parser.add_argument(
        "-c",
        "--config",
        action="append",
        metavar="NAME",
        help="print what these add up to, and where each value came from",
    )
    _overrides(parser)


COMMANDS: dict[str, tuple[str, Callable[[Parser], None], Callable[[argparse.Namespace], int | None]]] = {
    "train": ("train and evaluate, or resume, on this machine", _train, commands.train),
    "check": ("hold a config and its plug-ins to the invariants, in about a minute", _check, commands.check),
    "continue": ("train a finished run on the tasks that have arrived since", _continue, commands.continue_),
    "tune": ("run each method's best cell of a validation sweep on the test split", _tune, commands.tune),
    "reproduce": (
        "train and score a paper's row, or list the rows",
        _reproduce,
        commands.reproduce,
    ),
    "submit": ("`train`, `continue`, `tune`, `eval` or `reproduce` as Slurm jobs", _submit, commands.submit),
    "plan": ("what a submission will take: steps, memory, disk and GPU hours", _plan, commands.plan),
    "status": ("show each run's state, progress and result", _status, commands.status),
    "report": ("tabulate runs by method and benchmark", _report, commands.report),
    "eval": ("score saved encoders, or any backbone, in other ways or on other data", _eval, commands.evaluate),
    "embed": ("write the features of any number of images", _embed, commands.embed),
    "convert": ("bring stored embeddings into a newer encoder's space", _convert, commands.convert),
    "forget": ("remove images from all that a run keeps", _forget, commands.forget),
    "export": ("write a backbone for use without ucl-dist", _export, commands.export),
    "build": ("build a dataset's FFCV shards", _build, commands.build),
    "download": ("download a public dataset", _config, commands.download),
    "preview": ("draw the views and the stream of a config", _preview, commands.preview),
    "configs": ("list the presets, or print a resolved config", _configs, commands.configs),
}


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    if not arguments or arguments[0] not in COMMANDS:
        parser = Parser(prog="ucl-dist", description="Unsupervised continual learning, on one device or many nodes.")
        parser.add_argument("--version", action="version", version=__version__)
        choices = parser.add_subparsers(required=True, metavar="COMMAND")
        for name, (summary, _, _) in COMMANDS.items():
            choices.add_parser(name, help=summary)
        parser.parse_args(arguments)
    summary, add_arguments, command = COMMANDS[arguments[0]]
    parser = Parser(prog=f"ucl-dist {arguments[0]}", description=summary.capitalize() + ".", allow_abbrev=False)
    add_arguments(parser)
    parser.set_defaults(command=command, arguments=list(arguments))
    options = parser.parse_intermixed_args(arguments[1:])
    seeds = getattr(options, "seeds", None)
    if seeds:  # `--seeds 0 1 key=value`
        options.overrides += [word for word in seeds if "=" in word]
        options.seeds = [word for word in seeds if "=" not in word]
    if "=" in (getattr(options, "row", None) or ""):  # the name was left out
        options.overrides = [options.row, *options.overrides]
        options.row = None
    if hasattr(options, "cassle"):  # `RUNS... key=value`, where a folder's name may have an = too
        keys = [word for word in options.runs if "=" in word and not location(word).is_dir()]
        options.overrides = [*keys, *options.overrides]
        options.runs = [location(word) for word in options.runs if word not in keys]
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(sys.argv[1:] if arguments is None else arguments)
    under_srun = hasattr(options, "procs") and adopt_srun()

    def work() -> int | None:
        if under_srun and "MASTER_ADDR" not in os.environ:
            meet(Path("runs", "slurm"))
        return options.command(options)

    return as_rank(work)
