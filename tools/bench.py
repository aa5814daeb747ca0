"""Measure ucl-dist against the model's own limit and against what a user would write, on the device at hand.

Each part has a process of its own. One that fails is noted, the others still run, and the exit status is then 1.
"""

import argparse
import importlib.util
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benchmarks.record import Record


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="photographs (default: generated images)")
    parser.add_argument("--cifar10", type=Path, metavar="FOLDER", help="all of CIFAR-10 (default: generated images)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures, errors and versions here")
    parser.add_argument("--only", nargs="+", metavar="PART", help="in this order, as in: steps waits.build knn")
    parser.add_argument("--workloads", nargs="+", metavar="NAME", help="of the steps, only these, as in: mcc_32")
    parser.add_argument("--gpu", action="store_true", help="measure nothing unless a GPU can be used")
    parser.add_argument("--toy", action="store_true", help="run every part at a size whose figures mean nothing")
    parser.add_argument("--cpu-time", action="store_true", help="count processor time, as suits a busy machine")
    return parser.parse_args()


def measure(options: argparse.Namespace, work: Path, record: "Record") -> None:
    from benchmarks.images import write_images
    from benchmarks.parts import all_parts, chosen
    from benchmarks.processes import apart
    from ucl_dist.config.schema import Train
    from ucl_dist.engine.devices import check_kernels, uses_gpu

    if options.gpu and uses_gpu(Train(device="cuda")):
        check_kernels()
    parts = all_parts(work, options.cifar10, {})
    steps = chosen(parts, [f"steps.{name}" for name in options.workloads] if options.workloads else ["steps"])
    record.not_run = [name for name in chosen(parts, options.only) if name in steps or not name.startswith("steps.")]
    record.write()
    write_images(options.data, work)
    for name in list(record.not_run):
        try:
            figures = apart(all_parts(work, options.cifar10, record.measurements)[name])
        except Exception:
            record.errors[name] = traceback.format_exc()
            print(f"{name} FAILED\n{record.errors[name]}", flush=True)
        else:
            record.add(name, figures)
            print(
                name, json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}")), flush=True
            )
        record.not_run.remove(name)
        record.write()


def main() -> int:
    options = parse()
    if options.toy:
        os.environ["BENCH_TOY"] = "1"
    if options.cpu_time:
        os.environ["BENCH_CPU_TIME"] = "1"
    from benchmarks.record import Record
    from benchmarks.targets import targets
    from ucl_dist.runtime.errors import UserError

    record = Record(options.json, has_real_images=options.data is not None)
    print(record.setting, "\nSpeeds are crops, images or queries a second. Waits are seconds.")
    for library in ("lightly", "kornia", "ffcv", "timm"):
        if not importlib.util.find_spec(library):
            print(f"{library} is not installed, so nothing is compared with it.")
    try:
        with tempfile.TemporaryDirectory() as work:
            measure(options, Path(work), record)
    except UserError as error:
        record.errors["setting"] = str(error)
        record.write()
        print(error, file=sys.stderr)
        return 2

    for row in targets(record.measurements):
        if row["measured"] is not None:
            verdict = "met" if row["met"] else "MISSED"
            print(f"{row['name']:<48}{row['measured']:>10,.3f}  {row['bound']} {row['target']:<8g}{verdict}")
    failed = [*record.errors, *record.measurements.get("tests", {}).get("failed", ())]
    for name in failed:
        print(f"FAILED: {name}")
    if options.json:
        print(f"{options.json} holds the figures, the errors and the versions.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
