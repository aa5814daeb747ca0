"""The product's own loop, to be advanced by hand."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ucl_dist.config import Config
from ucl_dist.data.views import pixels
from ucl_dist.engine.cpu import keep_freed_memory
from ucl_dist.engine.ranks import Ranks
from ucl_dist.evaluation.records import Evaluation
from ucl_dist.experiments.runs import Run
from ucl_dist.workflows.assembly import Assembly
from ucl_dist.workflows.loop import Loop


@contextmanager
def looping(
    config: Config, ranks: Ranks | None = None, on_score: Callable[[Evaluation], None] = lambda _: None
) -> Iterator[tuple[Loop, list[dict[str, Any]]]]:
    """The loop, and the lines that it logs."""
    assembly = Assembly(config, ranks or Ranks(config.train))
    lines = list[dict[str, Any]]()
    if assembly.ranks.device.type == "cpu":
        keep_freed_memory(config.train.micro_batch is None)  # as the command line does
    # These few images would fit on the device, and CORe50's or ImageNet's would not.
    resident = 0 if config.data.size >= 128 else pixels.RESIDENT_BYTES
    with (
        patch.object(pixels, "RESIDENT_BYTES", resident),
        assembly.trainer() as trainer,
        tempfile.TemporaryDirectory() as folder,
    ):
        yield Loop(assembly, trainer, Run(Path(folder)), lines.append, on_score), lines
