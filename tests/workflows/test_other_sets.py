"""A set that only scores an encoder is asked about as the run's own images are, with keys that reach it."""

from pathlib import Path

import pytest

from tests.images import write_classes
from ucl_dist import load_config
from ucl_dist.cli import main
from ucl_dist.engine.ranks import Ranks
from ucl_dist.runtime.errors import UserError
from ucl_dist.workflows.guards import guards

MONTHS = ["2026-01", "2026-02"]


def test_eval_takes_dates_for_classes_only_when_it_is_told_to(tiny, capsys, messages):
    line = ["eval", str(tiny.train("train.stop_after=0").path), "--task", "untrained", "--on", "months"]
    write_classes(Path("months"), MONTHS)
    assert main(line) == 2
    assert "data.read.levels=[split,label]" in capsys.readouterr().err + messages.text
    assert main([*line, "data.read.levels=[split,label]"]) == 0


def test_a_refusal_of_a_guard_names_a_key_that_settles_it():
    write_classes(Path("months"), MONTHS)
    config = load_config("folder_seq", "train.device=cpu")

    def read(**keys):
        data = type(config.data)(guard=["months"], read_guard=keys)
        return guards(config.model_copy(update={"data": data}), Ranks(config.train))

    with pytest.raises(UserError, match=r"data\.read_guard\.levels=\[split,label\]"):
        read()
    assert read(levels=["split", "label"])["the guard months"].labels.tolist() == [0] * 7 + [1] * 7
