"""`ucl-dist embed`: the features of any number of images, in bounded memory."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ucl_dist.config import Config
from ucl_dist.data.sources.decode import Reading, decode
from ucl_dist.data.sources.every_image import every_image
from ucl_dist.data.sources.items import contents, reading_image
from ucl_dist.data.sources.threads import ahead
from ucl_dist.data.views.pixels import Images, pack, upload
from ucl_dist.engine.cpu import keep_freed_memory
from ucl_dist.engine.embedder import AHEAD, central_features
from ucl_dist.engine.learner import place
from ucl_dist.engine.ranks import Ranks, cores_per_rank
from ucl_dist.experiments.runs import Run
from ucl_dist.runtime.errors import UserError
from ucl_dist.workflows.encoder import load_from_run
from ucl_dist.workflows.index_maps import route
from ucl_dist.workflows.npz_writer import Spool, spooling
from ucl_dist.workflows.stored_run import note_revisions, stored_config

log = logging.getLogger(__name__)

BATCHES = 8  # that each rank takes in a round
JOB = 8  # images that a thread decodes at a time
BLANK = np.zeros((1, 1, 3), np.uint8)


def embed(
    path: Path,
    source: Path,
    out: Path,
    task: str | int = "accepted",
    overrides: Sequence[str] = (),
    plugins: Sequence[Path] = (),
    own_process: bool = True,
    space: str | int | None = None,
) -> Path:
    """The main rank lists the images and writes. All ranks read and encode them, round by round.

    With `space`, the features are mapped into that task's. An image that cannot be read costs none of the others.
    Only in a process of our own, and never in a user's notebook, is the C library's allocator tuned.
    """
    if out.suffix != ".npz":
        raise UserError(f"--out {out}: end the name in .npz.")
    run = Run(path)
    config = stored_config(run, None, overrides, plugins)
    name = run.encoder_name(task)
    target = name if space is None else run.encoder_name(space)
    way = route(run, name, target)
    note_revisions(run)
    ranks = Ranks(config.train)
    if own_process:
        keep_freed_memory(True)
    encoder = load_from_run(run, name, plugins, config)
    notes = {"run": run.record()["id"], "encoder": name, "checksum": encoder.checksum, "precision": ranks.precision}
    if target != name:
        notes.update(encoder=target, checksum=load_from_run(run, target, plugins, config).checksum, mapped_from=name)
    reading = encoder.description.preprocessing.reading
    backbone = encoder.backbone
    place(backbone, ranks.device, ranks.dtype)
    items = every_image(source, config.data)
    size = BATCHES * config.eval.batch * ranks.size

    with ExitStack() as stack:
        loader = stack.enter_context(closing(_Loader(config, reading, ranks.device)))
        spool = stack.enter_context(spooling(out)) if ranks.is_main else None
        rounds = iter(lambda: ranks.on_main(lambda: list(islice(items, size))), [])
        encoded = []
        jobs = ((batch, loader.start(batch.items)) for batch in _batches(rounds, config, ranks))
        for batch, loading in ahead(jobs, AHEAD):
            encoded.append(_encoded(backbone, config, ranks, *loading.result())[: len(batch.items)])
            if batch.ends:
                rows = ranks.gather(torch.cat(encoded), _counts(batch.ends, ranks)).cpu().numpy()
                encoded = []
                _check_finite(rows, batch.ends, ranks)
                if spool:
                    spool.add(way(rows[:, :-1]), batch.ends, rows[:, -1] == 0)
        may_skip = config.data.skip_unreadable
        ranks.on_main(lambda: _write(spool, out, notes, source, reading, may_skip) if spool else None)
    return out


def _write(spool: Spool, out: Path, notes: dict[str, str], source: Path, reading: Reading, may_skip: bool) -> None:
    """A file that lacks images takes the place of `out` only if it `may_skip` them."""
    count, first = spool.skipped
    found = None if first is None else _read(first, reading)
    why = f" {found}" if isinstance(found, UserError) else ""
    if not spool.images:
        raise UserError(f"{source} holds no images that can be read.{why}")
    if count and not may_skip:
        incomplete = out.with_suffix(".incomplete.npz")
        spool.write(incomplete, notes)
        raise UserError(
            f"{count:,} of the images are unreadable.{why}\n{incomplete} has all others, and lists those in `skipped`. "
            "Use that file, replace or remove them, or set data.skip_unreadable=true."
        )
    spool.write(out, notes)
    if count:
        log.warning("Left out %d unreadable images, which `skipped` lists.%s", count, why)


class _Batch(NamedTuple):
    """Some of this rank's images. It may have none, since every rank takes part in every round."""

    items: list[str]
    ends: list[str] | None  # all ranks' images of the round, if this is the rank's last batch in it


def _counts(round_: list[str], ranks: Ranks) -> list[int]:
    return [len(share) for share in np.array_split(np.arange(len(round_)), ranks.size)]


def _batches(rounds: Iterator[list[str]], config: Config, ranks: Ranks) -> Iterator[_Batch]:
    """All ranks have as many, so that they ask for the next round at the same point."""
    size = config.eval.batch
    for round_ in rounds:
        counts = _counts(round_, ranks)
        own = round_[sum(counts[: ranks.rank]) :][: counts[ranks.rank]]
        for start in range(0, max(counts), size):
            yield _Batch(own[start : start + size], round_ if start + size >= max(counts) else None)


class _Loader:
    """Threads decode a batch and send it to the device, while the main thread encodes an earlier one."""

    def __init__(self, config: Config, reading: Reading, device: torch.device) -> None:
        self._reading = reading
        self._device = device
        self._decoders = ThreadPoolExecutor(config.data.workers or cores_per_rank())
        self._packers = ThreadPoolExecutor(AHEAD)

    def start(self, items: list[str]) -> Future[tuple[Images, np.ndarray]]:
        """The images, and which of them could not be read. A blank one stands in for each of those."""
        jobs = [self._decoders.submit(self._read, items[start : start + JOB]) for start in range(0, len(items), JOB)]
        return self._packers.submit(self._packed, jobs)

    def close(self) -> None:
        for pool in (self._decoders, self._packers):
            pool.shutdown(cancel_futures=True)

    def _read(self, items: list[str]) -> list[np.ndarray | None]:
        found = [_read(item, self._reading) for item in items]
        return [None if isinstance(one, UserError) else one for one in found]

    def _packed(self, jobs: list[Future[list[np.ndarray | None]]]) -> tuple[Images, np.ndarray]:
        arrays = [array for job in jobs for array in job.result()] or [None]
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # a new thread starts on the first GPU
        images = pack([BLANK if array is None else array for array in arrays], self._device)
        return images, np.array([array is None for array in arrays])


def _read(item: str, reading: Reading) -> np.ndarray | UserError:
    try:
        with reading_image(item):
            return decode(contents(item), reading)
    except UserError as error:
        return error


def _encoded(backbone: nn.Module, config: Config, ranks: Ranks, images: Images, was_skipped: np.ndarray) -> Tensor:
    """[images, width + 1]: the features, and then 1 where they mean nothing."""
    features = central_features(backbone, images, config, ranks, mixed=True).float()
    return torch.cat([features, upload(was_skipped[:, None], ranks.device, torch.float32)], dim=1)


def _check_finite(rows: np.ndarray, items: list[str], ranks: Ranks) -> None:
    wrong = np.flatnonzero(~np.isfinite(rows).all(1) & (rows[:, -1] == 0))
    if len(wrong):
        remedy = "Set train.precision=fp32." if ranks.precision == "fp16" else "Choose another encoder with --task."
        raise UserError(f"The features of {items[wrong[0]]} are not finite in {ranks.precision}. {remedy}")
