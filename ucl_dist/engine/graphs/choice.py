"""Whether a run captures CUDA graphs."""

from ucl_dist.data.streams import Stream
from ucl_dist.engine import footprint
from ucl_dist.engine.graphs.library import Graphs
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.ranks import Ranks

# Of one rank's activations. By an estimate, an H100 takes longer over a larger step than Python takes to launch it.
SMALL_STEP_BYTES = 8 * 2**30
FEWEST_STEPS = 50  # of a task, or of an online stream. Capturing and proving take as long as some tens of steps


def graphs_for(learner: Learner, stream: Stream, crop_bytes: int, ranks: Ranks, memory: int) -> Graphs:
    """A run's graphs may hold a third of its device's memory."""
    config = learner.config
    if ranks.device.type != "cuda" or not repay(learner, stream, crop_bytes, ranks.size, memory):
        return Graphs(ranks)
    # A method may make some call only once for each batch.
    return Graphs(ranks, memory // 3, any_layers=config.train.graphs == "true", patience=2 * config.stream.repeats)


def repay(learner: Learner, stream: Stream, crop_bytes: int, ranks: int, memory: int) -> bool:
    """Return whether a run on GPUs uses graphs. A graph keeps its activations' memory, beside what eager steps need."""
    config = learner.config
    if config.train.graphs != "auto":
        return config.train.graphs == "true"
    # A graph may add up a weight's gradients in another order, so a resumed run would not repeat the same bits.
    if config.train.deterministic:
        return False
    steps = stream.iterations / (learner.tasks if config.knows_tasks else 1)
    activations = config.stream.batch * footprint.crops_per_arrival(learner) * crop_bytes / ranks
    has_room = footprint.surely_fits(learner, crop_bytes, ranks, memory // 2)
    return steps >= FEWEST_STEPS and activations <= SMALL_STEP_BYTES and has_room
