"""Each command in tools/ runs."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.images import write_classes
from tests.tiny import CHECKOUT
from ucl_dist.experiments import built_in_code

TOOLS = CHECKOUT / "tools"
CIFAR10 = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
# The others are run by test_bench.py, test_counts.py and the command line's tests. CI itself begins with setup.sh.
ELSEWHERE = {"bench.py", "rehearse.py", "build_ffcv.py", "setup.sh"}


@pytest.fixture
def output_of(monkeypatch, capsys):
    def run(script, *words):
        monkeypatch.syspath_prepend(TOOLS)
        monkeypatch.setattr(sys, "argv", [script, *map(str, words)])
        runpy.run_path(str(TOOLS / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_no_command_goes_without_a_test():
    here = set(re.findall(r'output_of\("(\S+)"', Path(__file__).read_text()))
    assert {path.name for path in TOOLS.iterdir() if path.is_file()} == here | ELSEWHERE


def test_the_published_tables_and_costs_are_written_from_the_rows(output_of, monkeypatch):
    written = {}
    monkeypatch.setattr(Path, "write_text", lambda path, text, **_: written.update({path: text}))
    output_of("published.py", "cmp_simsiam_cifar100")
    assert sorted(path.name for path in written) == ["reproducing.md", "row_petaflop.json"]
    assert written == {path: path.read_text() for path in written}, "run tools/published.py"


def test_the_config_reference_prints_its_page(output_of):
    assert re.search(r"^# Config reference\n.*\| `train.precision` ", output_of("config_reference.py"), re.S)


def test_the_lowest_releases_are_requirements_that_pip_takes(output_of):
    pinned = {line.name: str(line.specifier) for line in map(Requirement, output_of("lowest.py").splitlines())}
    assert "torch" not in pinned
    assert f'"numpy{pinned["numpy"].replace("==", ">=")}"' in (CHECKOUT / "pyproject.toml").read_text()


def test_recording_the_code_names_what_is_new_and_writes_what_the_package_ships(output_of, monkeypatch):
    shipped = built_in_code.released()
    monkeypatch.setattr(built_in_code, "RECORD", Path("record.json"))
    monkeypatch.setattr(built_in_code, "released", lambda: {**shipped, "strategies/lump.py": "other"})
    assert "Recorded strategies/lump.py" in output_of("record_code.py")
    assert json.loads(Path("record.json").read_text())["strategies/lump.py"] == shipped["strategies/lump.py"]


def test_shares_gives_a_share_for_each_strategy(output_of):
    root = write_classes(Path("cifar10"), CIFAR10, [("train", 6), ("test", 1)])
    keys = ["stream.batch=4", "stream.per_task=12", "model.width=2", "model.blocks=1", "data.size=8"]
    keys += ["model.projector_hidden=16", "model.projector_dim=16", "data.loader=direct", "train.device=cpu"]
    lines = output_of("shares.py", root, "--steps", 3, "--methods", "simsiam+si", "barlow+lump+atd", "--set", *keys)
    shares = dict(re.findall(r"(\w+) has \S+% at first, and then (\S+)%", lines))
    assert shares.keys() == {"si", "atd"}
    assert all(0 < float(share) <= 100 for share in shares.values())
