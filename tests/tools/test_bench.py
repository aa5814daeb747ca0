import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.tiny import CHECKOUT, environment, rehearsed
from ucl_dist.workflows.planning import speeds

OWN_TESTS = """
import pytest, torch
pytestmark = pytest.mark.gpu
def test_passes(): assert torch.ones(2, device="cuda").sum() == 2
def test_fails(): raise ValueError("the cause")
def test_skips(): pytest.skip("the reason")
"""


def bench(*words):
    line = [sys.executable, CHECKOUT / "tools" / "bench.py", "--toy", "--json", "out.json", *words]
    done = subprocess.run(line, env={**environment(), "CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    return done, json.loads(Path("out.json").read_text())


@pytest.mark.skipif(not all(map(find_spec, ("ffcv", "timm", "lightly"))), reason="needs FFCV, timm and lightly")
def test_every_part_runs_and_the_usual_scripts_do_our_work():
    done, written = bench("--cpu-time")
    assert (done.returncode, written["errors"], written["not_run"]) == (0, {}, []), done.stdout + done.stderr
    measured = written["measurements"]
    assert {"cifar10", "scoring", "scale_out", "probe"} <= measured.keys()  # these have no target on a CPU
    targets = {row["name"]: row for row in written["targets"]}
    unmeasured = [name for name, row in targets.items() if name.startswith("cpu") and row["met"] is None]
    assert unmeasured == []
    assert {row["measured"] for name, row in targets.items() if name.startswith("gpu")} == {None}
    knn = targets["cpu: kNN / product and top-k"]
    assert knn["measured"] == measured["knn"]["ours"] / measured["knn"]["bare"]
    assert knn["met"] == (knn["measured"] >= knn["target"])

    waits = measured["waits"]
    assert 0 < waits["embed"]["small"]["difference"] < 0.1  # torchvision resizes first, and then crops
    probe = waits["linear"]["small"]
    assert probe["our_accuracy"] == pytest.approx(probe["usual_accuracy"], abs=15)
    assert len(speeds.known([], Path("out.json"))) == len(measured["steps"])


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_gpu_check_goes_on_past_failures_and_leaves_all_in_one_file(tmp_path):
    Path("test_own.py").write_text(OWN_TESTS)
    options = f"--toy --workloads mcc_224 --cifar10 {tmp_path / 'absent'} --json {tmp_path / 'out.json'}"
    line = ["make", "-C", CHECKOUT, "gpu-check", f"GPU_PYTHON={sys.executable}", f"BENCH={options}"]
    done = rehearsed("run", *line, PYTEST_ADDOPTS=f"{tmp_path / 'test_own.py'} --numprocesses=0")
    written = json.loads(Path("out.json").read_text())
    assert done.returncode != 0
    assert (list(written["errors"]), written["not_run"]) == (["cifar10"], []), done.stdout + done.stderr
    assert "absent" in written["errors"]["cifar10"]
    assert (written["device"], written["toy"]) == ("Simulated GPU", True)
    assert {"python", "torch", "cuda"} <= written["versions"].keys()
    measured = written["measurements"]
    assert list(measured) == ["steps", "scoring", "tests", "waits"]
    assert all(measured["steps"]["mcc_224"][name] > 0 for name in ("ours", "limit", "peer_fp32"))
    assert 0 < measured["scoring"]["share"] < 1
    tests = measured["tests"]
    assert (tests["passed"], list(tests["skipped"].values())) == (1, ["the reason"])
    [error] = tests["failed"].values()
    assert "ValueError: the cause" in error


def test_without_a_gpu_the_check_measures_nothing_and_its_file_says_why():
    done, written = bench("--gpu")
    assert (done.returncode, written["measurements"]) == (2, {})
    assert "no GPU" in written["errors"]["setting"]
