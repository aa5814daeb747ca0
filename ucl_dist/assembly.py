"""The parts of a run, put together from its config."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ucl_dist.config import Config
from ucl_dist.data.build import Survey, prepare
from ucl_dist.data.manifest import Manifest
from ucl_dist.data.outline import of_catalog
from ucl_dist.data.pixels import Pixels
from ucl_dist.data.samples import select
from ucl_dist.data.streams import Stream
from ucl_dist.engine import footprint
from ucl_dist.engine.compiling import compiles
from ucl_dist.engine.cpu import keep_freed_memory
from ucl_dist.engine.devices import memory_bytes
from ucl_dist.engine.dry_run import DryRun, NeedsValuesError
from ucl_dist.engine.encoding import Encoding
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.ranks import Ranks, cores_per_rank
from ucl_dist.engine.trainer import Trainer
from ucl_dist.errors import UserError
from ucl_dist.evaluation.protocols import has_columns
from ucl_dist.registry import Registry
from ucl_dist.reporting.console import not_in_silence

log = logging.getLogger(__name__)


class Assembly:
    """The data comes first and alone, since it names the run, and a finished run needs no model."""

    def __init__(self, config: Config, ranks: Ranks, data_checked: bool = False) -> None:
        """With `data_checked`, the shards have just been compared with the dataset, and stand for it."""
        self.config, self.ranks = config, ranks
        self._memory = -ranks.highest([-memory_bytes(ranks.device)])[0]  # of the smallest device
        self.prepared = ranks.once(lambda: prepare(config.data, data_checked, self._check_before_reading))
        self.samples = select(self.prepared.manifest, config)
        self.stream = Stream(config, self.samples.train)

    @contextmanager
    def trainer(self) -> Iterator[Trainer]:
        config, ranks, samples, images = self.config, self.ranks, self.samples, self.stream.images
        learner = self._learner(self.prepared.manifest)
        columns = has_columns(learner.backbone)
        if columns and not samples.within_task:
            raise UserError(
                "A network with a column for each task is scored within tasks, which needs two classes in each."
            )
        if getattr(config.strategies.get("replay"), "memory_only", False) and images < config.memory.capacity:
            raise UserError(f"Steps begin once the memory is full, and {images} images never fill memory.capacity.")
        crop_bytes = footprint.bytes_per_crop(learner, ranks.compute_dtype.itemsize)
        micro_batch = ranks.once(lambda: self._micro_batch(learner, crop_bytes, self.prepared.manifest))
        if micro_batch != config.train.micro_batch:
            size = f"{self._memory / 2**30:.1f} GiB"
            log.info(
                "A step does not fit in %s, so it recomputes activations: train.micro_batch=%d.", size, micro_batch
            )
        if micro_batch and ranks.device.type == "cpu":
            keep_freed_memory(False)
        # A network that grows would be compiled again for each task.
        crops = 0 if columns else images * config.stream.repeats * footprint.crops_per_arrival(config)
        compiled = compiles(config.train.compile, ranks, crops * crop_bytes)
        with closing(Pixels(self.prepared, ranks.device, config.data.workers or cores_per_rank())) as pixels:
            yield Trainer(learner, Encoding(config, pixels, ranks, compiled, micro_batch), samples.labels)

    def _learner(self, manifest: Manifest) -> Learner:
        return Learner(self.config, Registry(self.config.plugins), len(manifest.classes), manifest.tasks)

    def _micro_batch(self, learner: Learner, crop_bytes: int, manifest: Manifest) -> int | None:
        """Refuses a step that cannot fit."""
        config, ranks = self.config, self.ranks
        if footprint.surely_fits(learner, crop_bytes, ranks.size, self._memory):
            return config.train.micro_batch
        dry_run = DryRun(config, manifest, ranks.device.type, ranks.precision)
        try:
            with not_in_silence(lambda: "working out how a step will fit the device."):
                fit = footprint.fit(dry_run, ranks.size, self._memory)
        except NeedsValuesError:
            log.info("This model cannot run on shapes alone, so nothing has checked that a step fits the device.")
            return config.train.micro_batch
        if fit.cost.peak > footprint.HOPELESS * self._memory:
            raise footprint.cannot_fit(config, fit, ranks.size, self._memory)
        return fit.micro_batch

    def _check_before_reading(self, survey: Survey) -> None:
        """Reading a dataset can take hours, and a step that cannot fit should not wait for that."""
        assert survey.catalog is not None
        manifest = of_catalog(survey.catalog, self.config.data).manifest
        learner = self._learner(manifest)
        self._micro_batch(learner, footprint.bytes_per_crop(learner, self.ranks.compute_dtype.itemsize), manifest)
