import json
import subprocess
import sys

from tests.tiny import CHECKOUT, environment


def test_the_benchmark_judges_what_it_measured_and_nothing_else(tmp_path):
    line = [sys.executable, CHECKOUT / "tools" / "bench.py", "--only", "knn", "--json", "out.json"]
    subprocess.run(line, env={**environment(), "CUDA_VISIBLE_DEVICES": ""}, check=True)
    written = json.loads((tmp_path / "out.json").read_text())
    speeds = written["measurements"]["knn"]
    [judged] = [row for row in written["targets"] if row["met"] is not None]
    assert judged["measured"] == speeds["ours"] / speeds["bare"]
    assert judged["met"] == (judged["measured"] >= judged["target"])
    assert {row["measured"] for row in written["targets"] if row["name"].startswith("gpu")} == {None}
