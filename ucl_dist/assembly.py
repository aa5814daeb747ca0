"""The parts of a run, put together from its config."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from ucl_dist.config import Config
from ucl_dist.data.build import prepare
from ucl_dist.data.pixels import Pixels
from ucl_dist.data.samples import select
from ucl_dist.data.streams import Stream
from ucl_dist.engine.encoding import Encoding
from ucl_dist.engine.footprint import repays_compiling
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.ranks import Ranks, cores_per_rank
from ucl_dist.engine.trainer import Trainer
from ucl_dist.errors import UserError
from ucl_dist.evaluation.protocols import has_columns
from ucl_dist.registry import Registry


class Assembly:
    """The data comes first and alone, since it names the run, and a finished run needs no model."""

    def __init__(self, config: Config, ranks: Ranks) -> None:
        self.config, self.ranks = config, ranks
        self.prepared = ranks.once(lambda: prepare(config.data))
        self.samples = select(self.prepared.manifest, config)
        self.stream = Stream(config, self.samples.train)

    @contextmanager
    def trainer(self) -> Iterator[Trainer]:
        config, ranks, samples, images = self.config, self.ranks, self.samples, self.stream.images
        learner = Learner(config, Registry(config.plugins), len(samples.classes), len(samples.train))
        columns = has_columns(learner.backbone)
        if columns and not samples.within_task:
            raise UserError(
                "A network with a column for each task is scored within tasks, which needs two classes in each."
            )
        if getattr(config.strategies.get("replay"), "memory_only", False) and images < config.memory.capacity:
            raise UserError(f"Steps begin once the memory is full, and {images} images never fill memory.capacity.")
        compiled = config.train.compile == "true"
        if config.train.compile == "auto" and ranks.device.type == "cuda" and ranks.size == 1 and not columns:
            compiled = repays_compiling(learner, images)
        with closing(Pixels(self.prepared, ranks.device, config.data.workers or cores_per_rank())) as pixels:
            yield Trainer(learner, Encoding(config, pixels, ranks, compiled), samples.labels)
