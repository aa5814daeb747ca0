"""The product's own loop, to be advanced by hand."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ucl_dist.assembly import Assembly
from ucl_dist.config import Config
from ucl_dist.data import pixels
from ucl_dist.engine.loop import Listener, Loop
from ucl_dist.engine.ranks import Ranks
from ucl_dist.runs import Run


@contextmanager
def looping(
    config: Config, ranks: Ranks | None = None, on_score: Listener = lambda _: None
) -> Iterator[tuple[Loop, list[dict[str, Any]]]]:
    """The loop, and the lines that it logs."""
    assembly, lines = Assembly(config, ranks or Ranks(config.train)), list[dict[str, Any]]()
    # These few images would fit on the device, and CORe50's or ImageNet's would not.
    resident = 0 if config.data.size >= 128 else pixels.RESIDENT_BYTES
    with (
        patch.object(pixels, "RESIDENT_BYTES", resident),
        assembly.trainer() as trainer,
        tempfile.TemporaryDirectory() as folder,
    ):
        yield Loop(trainer, assembly.stream, assembly.samples, Run(Path(folder)), lines.append, on_score), lines
