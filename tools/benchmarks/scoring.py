"""What evaluation costs in Seq-ImageNet-100."""

import time
from pathlib import Path
from unittest.mock import patch

from benchmarks.looping import looping
from benchmarks.timing import GPU, seconds, sized
from benchmarks.workloads import WORKLOADS
from ucl_dist.data.shards import reading
from ucl_dist.evaluation.scorer import Subject

IMAGES = 11 * (126_689 + 5_000)  # the bank and the test images, at the start and after each of ten tasks
CROPS = 14_394_000  # that the run trains on


def scoring(work: Path, crops_a_second: float | None) -> dict[str, float]:
    """Milliseconds an image: on the clock, of the main thread, and of all threads together.

    With the speed of the run's step on a GPU, it also gives evaluation's share of the whole run.
    """
    config = WORKLOADS["mcc_224"].config(work, "eval.bank_per_class=null", "train.compile=false")
    # As in the run, the cache is far smaller than the bank, so each image is decoded each time.
    with patch.object(reading, "CACHE_BYTES", sized(2**30 if GPU else 2**28, 2**24)), looping(config) as (loop, _):

        def evaluate() -> None:
            subject = Subject(lambda: loop.trainer.learner.encoder, None)
            loop.scoring.score(subject, subject, seen=1)

        evaluate()
        main, every = time.thread_time(), time.process_time()
        laps = {"ms": seconds(evaluate), "main_thread_ms": time.thread_time() - main}
        laps["all_threads_ms"] = time.process_time() - every
    figures = {name: 1e3 * lap / (len(loop.samples.bank) + len(loop.samples.test)) for name, lap in laps.items()}
    if GPU and crops_a_second:
        evaluating = IMAGES * figures["ms"] / 1e3
        figures["share"] = evaluating / (evaluating + CROPS / crops_a_second)
    return figures
