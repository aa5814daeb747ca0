"""The parts of a run, put together from its config."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property, partial

import numpy as np

from ucl_dist.config import Config
from ucl_dist.data.frames import read_frames
from ucl_dist.data.samples import Samples, SubsetSampler, by_class, select
from ucl_dist.data.shards.build import prepare
from ucl_dist.data.shards.manifest import READERS, Manifest
from ucl_dist.data.shards.size_estimate import of_catalog
from ucl_dist.data.shards.status import ShardStatus
from ucl_dist.data.streams import Stream
from ucl_dist.data.views.pixels import Pixels
from ucl_dist.engine import footprint
from ucl_dist.engine.compiling import compiles
from ucl_dist.engine.devices import memory_bytes
from ucl_dist.engine.dry_run import DryRun, NeedsValuesError
from ucl_dist.engine.encoding import Encoding
from ucl_dist.engine.graphs.choice import graphs_for
from ucl_dist.engine.graphs.library import Graphs
from ucl_dist.engine.learner import Learner, from_plugins
from ucl_dist.engine.ranks import Ranks, cores_per_rank
from ucl_dist.engine.trainer import Trainer
from ucl_dist.evaluation.features import has_task_networks
from ucl_dist.evaluation.records import Keys
from ucl_dist.experiments import migrations
from ucl_dist.experiments.history import Fork, data_after_fork, identity_of
from ucl_dist.experiments.identity import LINEAGE, Identity, scoring_of
from ucl_dist.experiments.initial_weights import note_departures
from ucl_dist.experiments.lookup import check_data
from ucl_dist.experiments.record import Record, with_subsets
from ucl_dist.experiments.registry import Registry
from ucl_dist.experiments.runs import Run, first_record
from ucl_dist.models.description import Description, white_of
from ucl_dist.runtime.console import silently, watchdog
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.locks import sharing
from ucl_dist.workflows.stored_run import inherited_hashes

log = logging.getLogger(__name__)


class Assembly:
    """The data comes first and alone, since it names the run, and a finished run needs no model."""

    def __init__(
        self, config: Config, ranks: Ranks, data_checked: bool = False, fork: Fork | None = None, goes_on: bool = False
    ) -> None:
        """With `data_checked`, the shards have just been compared with the dataset, and stand for it.

        A run that `goes_on` from its own `fork` has other data than its folder says. A branch's fork is in its config.
        """
        self.config = config
        self.ranks = ranks
        # A stored run has its own of these, which `adopt` sets.
        self.inherited: np.ndarray | None = None
        self.drawing: SubsetSampler = by_class
        self.pauses: list[int] = []
        self.fork = fork or Fork.of(config)
        self.first_serial = 0
        self.has_checkpoint = self.fork is not None
        self._goes_on = goes_on
        self._record: Record | None = None
        self._memory = -ranks.all_max([-memory_bytes(ranks.device)])[0]  # of the smallest device
        check = (lambda _: None) if goes_on else partial(check_data, config)
        data = config.data if goes_on else data_after_fork(config)
        self.prepared = ranks.on_main(lambda: prepare(data, data_checked, self._check_before_reading, check))

    def adopt(self, run: Run) -> Record:
        """Call this before `samples`, `stream` and `trainer` are used. Return the run's record, or its first one."""
        ranks = self.ranks
        fork = self.fork
        stored = ranks.on_main(lambda: run.record() if run.exists else None)
        record = stored or first_record(self.config, self.identity, self.scoring)
        self._record = record = fork.inherit(record) if fork and not stored else record
        record["scoring"] = with_subsets(record["scoring"], record)
        self.drawing = migrations.drawing(record)
        self.pauses = record["pauses"]
        self.first_serial = record["origin"]["serial"] if record["origin"] else 0
        self.has_checkpoint = bool(fork) or ranks.on_main(lambda: run.checkpoints.next_serial > 0)
        self.inherited = ranks.on_main(lambda: inherited_hashes(fork.run if fork else run, self.config))
        start = self.config.model.weights
        if start and not stored and not fork:
            registry = Registry(self.config.plugins)
            own = Description.of(self.config, white_of(self.prepared.manifest), from_plugins(self.config, registry))
            ranks.on_main(lambda: note_departures(start, own, registry))
        return record

    @property
    def scoring(self) -> Keys:
        return with_subsets(self._scoring, self._record) if self._record else self._scoring

    @cached_property
    def _scoring(self) -> Keys:
        return scoring_of(self.config, self.prepared.manifest, self.prepared.loader)

    @property
    def identity(self) -> Identity:
        """This is not cached, since a stored run may go on in another precision than the ranks first took."""
        data = self.prepared.manifest, self.prepared.loader
        identity = identity_of(self.config, *data, self.ranks.precision, self.fork if self._goes_on else None)
        lineage = self._record["identity"].lineage if self._record and not self.fork else []
        return Identity({**identity, LINEAGE: lineage}) if lineage else identity

    @cached_property
    def samples(self) -> Samples:
        return select(self.prepared.manifest, self.config, self.drawing, self.inherited)

    @cached_property
    def stream(self) -> Stream:
        samples = self.samples
        frames = self.ranks.on_main(lambda: read_frames(self.config, self.prepared))
        return Stream(self.config, samples.train, self.pauses, bool(samples.classes), samples.labels, frames)

    @property
    def is_as_if_unbroken(self) -> bool:
        unbroken = Stream(self.config, self.samples.train, (), bool(self.samples.classes))
        return self.stream.batch_sizes() == unbroken.batch_sizes()

    @contextmanager
    def encoding(
        self, compiled: bool = False, micro_batch: int | None = None, graphs: Graphs | None = None
    ) -> Iterator[Encoding]:
        workers = self.config.data.workers or cores_per_rank()
        with closing(Pixels(self.prepared, self.ranks.device, workers)) as pixels:
            yield Encoding(self.config, pixels, self.ranks, compiled, micro_batch, graphs)

    @contextmanager
    def trainer(self) -> Iterator[Trainer]:
        with sharing(self.prepared.folder / READERS), self._trainer() as trainer:  # a model may take minutes to load
            yield trainer

    @contextmanager
    def _trainer(self) -> Iterator[Trainer]:
        config = self.config
        ranks = self.ranks
        samples = self.samples
        images = self.stream.images
        learner = self._learner(self.prepared.manifest, blank=self.has_checkpoint)
        grows = has_task_networks(learner.backbone)
        if grows and samples.tasks_own_classes and not samples.within_task:
            raise UserError("A network for each task is scored within tasks, which needs two classes in each.")
        for hooks in learner.hooks:
            hooks.check_stream(learner, images)

        crop_bytes = footprint.bytes_per_crop(learner, ranks.compute_dtype.itemsize)
        micro_batch = ranks.on_main(lambda: self._micro_batch(learner, crop_bytes, self.prepared.manifest))
        if micro_batch != config.train.micro_batch:
            size = f"{self._memory / 2**30:.1f} GiB"
            log.info(
                "A step does not fit in %s, so it recomputes activations: train.micro_batch=%d.", size, micro_batch
            )
        # A network that grows would be compiled again for each task.
        crops = 0 if grows else images * config.stream.repeats * footprint.crops_per_arrival(learner)
        compiled = compiles(config.train.compile, ranks, crops * crop_bytes)
        graphs = graphs_for(learner, self.stream, crop_bytes, ranks, self._memory)
        with self.encoding(compiled, micro_batch, graphs) as encoding:
            yield Trainer(learner, encoding, samples.labels)

    def _learner(self, manifest: Manifest, blank: bool) -> Learner:
        config = self.config
        registry = Registry(config.plugins)
        if registry.objectives[config.objective.name].supervised and not manifest.has_labelled_stream:
            raise UserError(f"Cannot use {config.objective.name}: it needs labels, and the stream has none.")
        return Learner(config, registry, len(manifest.classes), manifest.tasks, blank)

    def _micro_batch(self, learner: Learner, crop_bytes: int, manifest: Manifest) -> int | None:
        """Refuse a step that cannot fit."""
        config = self.config
        ranks = self.ranks
        if config.train.stop_after == 0 or footprint.surely_fits(learner, crop_bytes, ranks.size, self._memory):
            return config.train.micro_batch
        dry_run = DryRun(config, Registry(config.plugins), manifest, ranks.device.type, ranks.precision)
        try:
            with watchdog(lambda: "working out how a step will fit the device."):
                fit = footprint.fit(dry_run, ranks.size, self._memory)
        except NeedsValuesError:
            log.info("This model cannot run on shapes alone, so nothing has checked that a step fits the device.")
            return config.train.micro_batch
        if fit.cost.peak > footprint.HOPELESS * self._memory:
            raise footprint.cannot_fit(config, fit, ranks.size, self._memory)
        return fit.micro_batch

    def _check_before_reading(self, status: ShardStatus) -> None:
        """Reading a dataset can take hours, and a step that cannot fit should not wait for that."""
        assert status.catalog is not None
        manifest = of_catalog(status.catalog, self.config.data).manifest
        has_begun = self.has_checkpoint or (self.config.run_dir is not None and Run(self.config.run_dir).exists)
        with silently():  # the run's own learner will say the same
            learner = self._learner(manifest, blank=has_begun)
        self._micro_batch(learner, footprint.bytes_per_crop(learner, self.ranks.compute_dtype.itemsize), manifest)
