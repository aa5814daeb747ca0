"""The tests that need a GPU, as a part of the benchmark, so that one file holds all that a GPU has shown."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from benchmarks.processes import TOOLS
from ucl_dist.runtime.limits import cores

MOST_WORKERS = 8  # they share one GPU


def gpu_tests(work: Path) -> dict[str, Any]:
    """How many passed, why any were skipped, and the error of each that failed. PYTEST_ADDOPTS can choose tests."""
    report = work / "tests.xml"
    workers = min(MOST_WORKERS, cores())
    options = f"--numprocesses={workers} {os.environ.get('PYTEST_ADDOPTS', '')}"  # the user's come last, and so win
    line = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", f"--junitxml={report}"]
    environment = {**os.environ, "PYTEST_ADDOPTS": options}
    done = subprocess.run(line, cwd=TOOLS.parent, env=environment, capture_output=True, text=True)
    if done.returncode not in (0, 1) or not report.exists():
        raise RuntimeError(f"pytest ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    outcomes: dict[str, Any] = {"passed": 0, "skipped": {}, "failed": {}}
    for case in ElementTree.parse(report).iter("testcase"):
        name = f"{case.get('classname')}::{case.get('name')}"
        problems = [*case.iter("failure"), *case.iter("error")]
        skip = case.find("skipped")
        if problems:
            outcomes["failed"][name] = "\n".join(problem.text or problem.get("message", "") for problem in problems)
        elif skip is not None:
            outcomes["skipped"][name] = skip.get("message")
        else:
            outcomes["passed"] += 1
    return outcomes
