"""Classes from a notebook's cells."""

import linecache
import sys
import types

import pytest

import ucl_dist
from tests.tiny import assert_same_run, losses
from ucl_dist.cli import main
from ucl_dist.experiments.runs import Run
from ucl_dist.runtime.errors import UserError

pytestmark = pytest.mark.usefixtures("without_reports")
SET_UP = """
import torch.nn.functional as F
from ucl_dist.config import Options
from ucl_dist.config.section import Weight
from ucl_dist.strategies.strategy import Strategy

POWER = 2
term = open  # which the class's own local hides

def spread(features):
    return F.normalize(features, dim=-1).mean(0).pow(POWER).sum()

class SpreadOptions(Options):
    weight: Weight = 0.5
"""
METHOD = """
class MySpread(Strategy):
    Options = SpreadOptions

    def loss(self, step):
        term = spread(step.features["main"])
        return {"spread": self.options.weight * term}

ran.append("a cell's other lines must run once")
"""


@pytest.fixture
def notebook(monkeypatch):
    """It runs cells as IPython does: in a `__main__` without a file, with their text in `linecache`."""
    module = types.ModuleType("__main__")
    module.ran = []
    monkeypatch.setitem(sys.modules, "__main__", module)

    def run(*cells):
        for text in cells:
            name = f"<cell {len(linecache.cache)}>"
            monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(keepends=True), name))
            exec(compile(text, name, "exec"), vars(module))
        return module

    return run


def train(tiny, part, *words, name="run"):
    presets, keys = tiny.words(*words, name=name)
    return Run(ucl_dist.train(ucl_dist.load_config(*presets, part, *keys)))


def test_a_cells_class_trains_as_the_plug_in_of_its_code_and_goes_on_without_the_notebook(tiny, notebook, tmp_path):
    cells = notebook(SET_UP, METHOD)
    run = train(tiny, cells.MySpread, "strategies.my_spread.weight=2", "train.stop_after=4")
    assert main(["train", "-c", str(run.path / "config.yaml")]) == 0
    assert len(cells.ran) == 1
    plugin = tmp_path / "mine.py"
    plugin.write_text(f"ran = []{SET_UP}{METHOD}STRATEGIES = {{'my_spread': MySpread}}")
    assert_same_run(run, tiny.train(f"plugins=[{plugin}]", "strategies.my_spread.weight=2", name="file"), exact=True)


def test_what_the_class_refers_to_is_part_of_its_code_and_the_rest_of_the_notebook_is_not(tiny, notebook):
    first = train(tiny, notebook(SET_UP, METHOD).MySpread, name=None)
    assert train(tiny, notebook("other = 1", METHOD + "ran.clear()").MySpread, name=None) == first
    assert losses(train(tiny, notebook("POWER = 4").MySpread, name=None)) != losses(first)
    with pytest.raises(UserError, match="uses POWER, a Tensor"):
        train(tiny, notebook("import torch; POWER = torch.ones(1)").MySpread)
