"""What happens around a task's steps when an encoder is kept up to date: the map, the verdict and the index maps."""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ucl_dist.data.samples import Samples
from ucl_dist.data.streams import Stream
from ucl_dist.engine.trainer import Trainer
from ucl_dist.evaluation.held_out import accuracy
from ucl_dist.experiments.runs import Run
from ucl_dist.models.whitening import Whitening, unmapped, whitening_of
from ucl_dist.runtime.seeds import generator
from ucl_dist.workflows import gate, index_maps
from ucl_dist.workflows.gate import LABELLED, LAST, MAP, TRAINED, Index, Verdict, describe
from ucl_dist.workflows.guards import Judge, guards

__all__ = ["Update", "Verdict", "describe"]

log = logging.getLogger(__name__)

FEWEST_UNJUDGED = 60  # images from which a map has been measured to be safe without labels
# The map of a trained backbone and the index maps are fitted on as many images as the task has, within these limits.
FEWEST_REFITTED = 1024
MOST_REFITTED = 4096
REMEMBERED = 0.25  # the share of those that is from earlier tasks, if the memory has them


def refitted(images: int) -> int:
    """Return how many images a trained backbone's map is fitted on, at most, after a task of so many."""
    return min(max(images, FEWEST_REFITTED), MOST_REFITTED)


class Update:
    """The loop calls this on every rank, before a task's first step and after its last.

    `poll` may save a checkpoint and stop the run, which then repeats the call. So both calls work on copies, and
    change the trainer only once they poll no more.
    """

    def __init__(self, trainer: Trainer, samples: Samples, run: Run, poll: Callable[[], None]) -> None:
        self._config = trainer.learner.config
        self.is_active = self._config.update.enabled
        self._trainer = trainer
        self._ranks = trainer.ranks
        self._samples = samples
        self._run = run
        self._poll = poll
        self._guards = guards(self._config, self._ranks)
        self._stream = Stream(self._config, samples.train, has_labels=bool(samples.classes)) if self.is_active else None
        self._first_views: dict[int, Tensor] = {}  # of the task in hand, by the backbone as it was before its steps

    def begin(self, task: int) -> None:
        """Add the task to the map, through which its steps then train. It is not called for a task that has none."""
        self._take(self._grown(task))

    def end(self, task: int, before: dict[str, Tensor], earlier: Sequence[Verdict] = ()) -> Verdict:
        """Leave the trainer with the encoder to ship. `before` is its state at the last task's end, or at the start."""
        verdict, whitening, maps = self._judged(task, before, earlier)
        self._first_views.clear()
        self._ranks.on_main(lambda: index_maps.write(self._run, task, maps))
        if verdict["chosen"] != TRAINED:
            self._trainer.go_back(before, keep_memory=verdict["accepted"])
        self._take(whitening)
        return verdict

    def _judged(
        self, task: int, before: dict[str, Tensor], earlier: Sequence[Verdict]
    ) -> tuple[Verdict, Whitening, index_maps.Maps]:
        """Return the verdict, the chosen encoder's map, and the maps between its space and the last one's."""
        assert self._stream is not None
        current = self._trainer.learner.encoder
        last = self._trainer.learner.encoder_in(before)
        candidates = {LAST: whitening_of(last)}
        if len(self._images(task)) < 2:
            return gate.rejected("It has too few usable images to learn from.", earlier), candidates[LAST], {}

        has_trained = self._stream.has_steps(task)
        candidates[MAP] = copy.deepcopy(whitening_of(current)) if has_trained else self._grown(task)
        judges = self._judges(task)
        if judges:
            log.info("Comparing the candidates on %s labelled images.", f"{sum(len(j.ids) for j in judges.values()):,}")
        trained_views = None
        if has_trained and LABELLED in judges:
            trained_views = self._refitting_views(current, task)
            if self._ranks.on_main(lambda: bool(trained_views.isfinite().all())):
                candidates[TRAINED] = self._fitted(Whitening(trained_views.shape[-1]), [trained_views])

        scores: gate.Scores = {}
        mapped: dict[str, dict[str, Tensor]] = {}
        for name, judge in judges.items():
            networks = [last, current] if TRAINED in candidates else [last]
            raw = judge.features(networks, self._trainer.encoding, self._poll)
            mapped[name] = {one: own.map(raw[one == TRAINED]).cpu() for one, own in candidates.items()}
            scores[name] = self._scores(mapped[name], judge)
        verdict = gate.decide(scores, earlier)
        chosen = verdict["chosen"]
        if chosen == LAST:
            return verdict, candidates[LAST], {}

        pairs = None
        if chosen == TRAINED and trained_views is not None:
            last_views = self._refitting_views(last, task, self._first_views.get(task))
            pairs = last_views.flatten(0, 1), trained_views.flatten(0, 1)
        maps = index_maps.between(candidates[LAST], candidates[chosen], pairs) if self._ranks.is_main else {}
        verdict["index"] = self._ranks.on_main(lambda: _index(maps, chosen, mapped.get(LABELLED), judges.get(LABELLED)))
        return verdict, candidates[chosen], maps

    def _judges(self, task: int) -> dict[str, Judge]:
        """A labelled stream is judged on the tasks that have arrived."""
        samples = self._samples
        bank = samples.bank[samples.tasks[samples.bank] <= task] if samples.labelled else samples.bank
        own = Judge.of(samples, bank)
        return {LABELLED: own, **self._guards} if own else self._guards

    def _scores(self, features: dict[str, Tensor], judge: Judge) -> dict[str, float]:
        return self._ranks.on_main(lambda: {one: accuracy(x, x, judge.labels) for one, x in features.items()})

    def _images(self, task: int) -> np.ndarray:
        """Return the task's ids in a random order, so that the first of them are a fair sample."""
        assert self._stream is not None
        return generator(self._config.seed, "map order", task).permutation(self._stream.images_of(task))

    def _views(self, network: nn.Module, ids: np.ndarray, purpose: str, task: int) -> Iterator[Tensor]:
        rng = generator(self._config.seed, purpose, task)
        with unmapped(network):
            yield from self._trainer.encoding.plain_and_augmented(network, ids, rng, self._poll)

    def _grown(self, task: int) -> Whitening:
        """Return the encoder's map with the task's images added to it."""
        encoder = self._trainer.learner.encoder
        first: list[Tensor] = []
        log.info("Fitting the map on %s images.", f"{len(self._images(task)):,}")

        def batches() -> Iterator[Tensor]:
            for batch in self._views(encoder, self._images(task), "map", task):
                if sum(map(len, first)) < MOST_REFITTED:
                    first.append(batch)
                yield batch

        fewest = 0 if LABELLED in self._judges(task) else FEWEST_UNJUDGED
        whitening = self._fitted(copy.deepcopy(whitening_of(encoder)), batches(), fewest)
        self._first_views = {task: torch.cat(first)}
        return whitening

    def _fitted(self, whitening: Whitening, batches: Iterable[Tensor], fewest: int = 0) -> Whitening:
        """Add the batches to its sums. All ranks take the main one's map, since their devices may round differently."""
        whitening.to(self._ranks.device, self._ranks.dtype).add(batches)
        if whitening.count >= fewest:
            whitening.fit()
        for buffer in whitening.buffers():
            buffer.copy_(self._ranks.from_main(buffer))
        return whitening

    def _refitting_views(self, network: nn.Module, task: int, first: Tensor | None = None) -> Tensor:
        """Return [images, 2, width] for a sample of the task and the memory. `first` has the task's, if known."""
        own = self._images(task)
        count = refitted(len(own))
        remembered = np.setdiff1d(self._trainer.memory.ids, own)
        remembered = generator(self._config.seed, "map memory", task).permutation(remembered)
        remembered = remembered[: max(int(REMEMBERED * count), count - len(own))]
        own = own[: count - len(remembered)]
        of_task = self._views(network, own, "map", task) if first is None else [first[: len(own)]]
        return torch.cat([*of_task, *self._views(network, remembered, "remembered map", task)])

    def _take(self, whitening: Whitening) -> None:
        """Give the map to the backbone and to each copy of it, so that a teacher's features stay comparable."""
        state = whitening.state_dict()
        for module in self._trainer.learner.modules():
            if isinstance(module, Whitening):
                module.load_state_dict(state)


def _index(maps: index_maps.Maps, chosen: str, features: dict[str, Tensor] | None, judge: Judge | None) -> Index:
    """Measure how an index of the labelled images fares. The maps were not fitted on those."""
    exact = chosen == MAP
    if features is None or judge is None:
        return Index(exact=exact, old=None, unmapped=None, queries_mapped=None, index_converted=None)
    old = features[LAST]
    new = features[chosen]
    return Index(
        exact=exact,
        old=accuracy(old, old, judge.labels, k=1),
        unmapped=accuracy(new, old, judge.labels, k=1),
        queries_mapped=accuracy(maps["backward"](new), old, judge.labels, k=1),
        index_converted=accuracy(new, maps["forward"](old), judge.labels, k=1),
    )
