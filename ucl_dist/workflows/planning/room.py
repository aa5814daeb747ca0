"""How much disk and host memory a run needs, and how many runs a GPU has room for."""

from ucl_dist.data.shards.manifest import Manifest
from ucl_dist.data.shards.reading import CACHE_BYTES
from ucl_dist.engine.checkpoints import KEPT
from ucl_dist.engine.devices import CONTEXT_BYTES
from ucl_dist.engine.learner import Learner

PROCESS_BYTES = 4 * 2**30  # assumed for Python, PyTorch, CUDA's libraries, pinned buffers and the compiler
COPIES_OF_WEIGHTS = 4  # a checkpoint passes through the host, with the optimiser's state
# A run on a GPU is given this many times its step's peak, for CUDA graphs, gaps between tensors and evaluation.
PEAKS = 2.5


def host_need(weight_bytes: int, manifest: Manifest | None) -> int:
    """Bytes for one process of a run on a GPU. Without a manifest, the cache of decoded images is taken to be full."""
    cache = CACHE_BYTES
    if manifest:
        largest = max(entry.largest for entry in manifest.entries)
        cache = min(cache, 3 * largest * sum(entry.count for entry in manifest.entries))
    return PROCESS_BYTES + cache + COPIES_OF_WEIGHTS * weight_bytes


def runs_that_fit(peak: int, gpu_bytes: int) -> int:
    """Count the runs that fit, so that none recomputes for the others' sake."""
    return max(1, int(gpu_bytes // (PEAKS * peak + CONTEXT_BYTES)))


def checkpoint_bytes(learner: Learner) -> int:
    """Return the disk that checkpoints take: the newest two, and the ends of tasks within `history.keep_gib`."""
    config = learner.config
    moments = 2 if config.optimizer.name == "adamw" else 1
    one = sum(tensor.nbytes for tensor in learner.state_dict().values())
    one += moments * sum(parameter.nbytes for parameter in learner.trainable())
    return KEPT * one + min(learner.tasks - 1, int(config.history.keep_gib * 2**30 // one)) * one
