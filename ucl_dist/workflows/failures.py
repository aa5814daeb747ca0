"""Turning a run's failure into a message, and leaving that in its folder."""

import platform
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from ucl_dist.engine.footprint import out_of_memory
from ucl_dist.engine.trainer import Trainer
from ucl_dist.experiments.runs import Run
from ucl_dist.runtime.console import printable
from ucl_dist.runtime.errors import RunError, UserError
from ucl_dist.runtime.signals import InterruptedRunError

PAGE_SECONDS = 15


def _explained(message: str, trainer: Trainer) -> RunError | None:
    """Explain the errors that PyTorch gives no type of their own."""
    if "Timed out waiting" in message:
        minutes = trainer.learner.config.train.timeout_minutes
        return RunError(
            f"Rank {trainer.ranks.rank} waited train.timeout_minutes={minutes:g} for a rank that does not answer.\n"
            "Repeat the command to go on from the last checkpoint."
        )
    operator, found, _ = message.partition(" does not have a deterministic implementation")
    if found:
        return UserError(
            f"train.deterministic=true, and PyTorch has no repeatable form of {operator}, which this run uses."
        )
    return None


@contextmanager
def failure_noted(run: Run, trainer: Trainer, write_page: Callable[[], None]) -> Iterator[None]:
    """The first rank to fail leaves its error and the page in the run's folder. Others may fail only since it has gone.

    They wait for the page, because a launcher ends all ranks as soon as one has ended.
    """
    try:
        try:
            yield
        except torch.OutOfMemoryError as error:
            traceback.clear_frames(error.__traceback__)  # they hold the step's activations
            raise out_of_memory(trainer.rows, trainer.encoding.micro_batch) from error
        except RuntimeError as error:
            explained = _explained(str(error), trainer)
            if explained:
                raise explained from error
            raise
    except InterruptedRunError:
        if trainer.ranks.is_main:
            write_page()
        raise
    except Exception as error:
        text = str(error) if isinstance(error, RunError) else traceback.format_exc()
        try:
            with run.error.open("x") as file:
                file.write(printable(f"Rank {trainer.ranks.rank} on {platform.node()}:\n{text}\n"))
            write_page()
        except FileExistsError:
            deadline = time.monotonic() + PAGE_SECONDS
            while not run.page.exists() and time.monotonic() < deadline:
                time.sleep(0.1)
        except OSError:
            pass  # the disk may be full
        raise
