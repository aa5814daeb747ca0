"""Scoring a run's encoders: in the loop, again when the scoring has changed, and for `ucl-dist eval`."""

import logging
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import cast

from torch import nn

from ucl_dist.data.samples import Samples
from ucl_dist.data.shards.prepared import Prepared
from ucl_dist.engine import checkpoints
from ucl_dist.engine.encoding import Encoding
from ucl_dist.engine.learner import place
from ucl_dist.evaluation import summaries
from ucl_dist.evaluation.metrics import headline
from ucl_dist.evaluation.progress import after_each_task
from ucl_dist.evaluation.records import KNN, Evaluation, History, Keys, Moment, Scores, Summary
from ucl_dist.evaluation.scorer import Scorer, Subject
from ucl_dist.experiments import built_in_code, migrations
from ucl_dist.experiments.identity import SCORER_REVISION, differences, in_words
from ucl_dist.experiments.plugins import Plugin
from ucl_dist.experiments.registry import Registry
from ucl_dist.experiments.runs import START, Run, encoder_of
from ucl_dist.models.description import Preprocessing, white_of
from ucl_dist.runtime.storage import digest, file_digest
from ucl_dist.workflows.baseline import baseline
from ucl_dist.workflows.encoder import load_from_run

log = logging.getLogger(__name__)


class Scoring:
    """Scores encoders on one dataset as its config asks, and turns the scores into results."""

    def __init__(
        self,
        encoding: Encoding,
        prepared: Prepared,
        samples: Samples,
        store: Path,
        poll: Callable[[], None] = lambda: None,
    ) -> None:
        self.encoding = encoding
        self.config = encoding.config
        self.samples = samples
        self._gone = prepared.past_parts
        self._registry = Registry(self.config.plugins)
        self._protocols = self._registry.protocols(self.config)
        keys = {name: [*self._depends_on(prepared), self._keys_of(name)] for name in self._protocols}
        self.score = Scorer(encoding, samples, self._protocols, keys, store, poll).score

    def _depends_on(self, prepared: Prepared) -> list[object]:
        """List what every protocol's scores depend on, besides the encoder's file."""
        config = self.config
        manifest = prepared.manifest
        images = self.samples.scored, manifest.has_hashes or manifest.fingerprint, manifest.encoding(prepared.loader)
        columns = self.samples.columns, self.samples.within_task, config.joint
        reading = Preprocessing.of(config, white_of(manifest)).model_dump(mode="json")
        del reading["keep_panoramas"]  # the images' hashes show it, where it changes any
        models = built_in_code.edits(file for file in built_in_code.TEXTS if file.startswith("models/"))
        code = SCORER_REVISION, models, [Plugin(path).code_digest for path in config.plugins]
        return [images, columns, reading, code, self.encoding.ranks.precision, config.seed]

    def _keys_of(self, name: str) -> list[object]:
        votes = [self.config.eval.k, self.config.eval.temperature] if name == "knn" else []
        return [self._registry.code("PROTOCOLS", name), self._protocols[name].options.model_dump(mode="json"), *votes]

    def placed(self, network: nn.Module) -> nn.Module:
        place(network, self.encoding.ranks.device, self.encoding.ranks.dtype)
        return network

    def saved(self, run: Run, name: str, network: nn.Module | None = None) -> Subject:
        """Return one of a run's encoders. A `network` that is in memory stands for its file."""

        def load() -> nn.Module:
            return network or self.placed(load_from_run(run, name, self.config.plugins, self.config).backbone)

        return Subject(cache(load), self.encoding.ranks.on_main(partial(file_digest, run.encoder(name))))

    def start_of(self, run: Run) -> Subject:
        """Return a run's starting encoder, which an earlier release may have left without statistics."""
        ranks = self.encoding.ranks
        header = ranks.on_main(partial(checkpoints.header_of, run.encoder(START)))
        if header and migrations.lacks_statistics(header) and not self._gone:
            fitted = baseline(self.saved(run, START).load().train(), self.encoding, self.samples)
            ranks.on_main(lambda: checkpoints.write_encoder(run.encoder(START), fitted.state_dict(), header))
        return self.saved(run, START)

    def again(self, run: Run, evaluations: list[Evaluation], old: Keys, new: Keys) -> list[Evaluation]:
        """Score a run's saved encoders. Evaluations inside tasks saved none, and are left out."""
        why = "The scoring has changed, so the saved encoders are scored again. The earlier scores are kept."
        log.info("%s", "\n  ".join([why, *in_words(differences(old, new))]))
        start = self.start_of(run)
        found = []
        for evaluation in [evaluations[0], *(one for one in evaluations if one["row"] is not None)]:
            row = evaluation["row"]
            if self.samples.classes or (row or 0) >= self._gone:  # without labels, a task is scored on its own images
                subject = start if row is None else self.saved(run, encoder_of(row))
                moment = cast(
                    Moment, {key: value for key, value in evaluation.items() if key in Moment.__annotations__}
                )
                evaluation = {**moment, **self.score(subject, start, 0 if row is None else row + 1)}
            found.append(evaluation)
        return found

    def about(self, name: str) -> Summary:
        """Describe a protocol, so that a table can do so without its code."""
        settings = summaries.settings_of(name, self.config, self.samples)
        if name in KNN:
            return settings
        protocol = self._protocols[name]
        code = self._registry.code("PROTOCOLS", name)
        setting = {**protocol.setting, **({} if code == "revision 1" else {"code": digest(code)[:12]})}
        return {**settings, "words": protocol.words, "measure": protocol.measure, "setting": setting}

    def scores(self, scoring: Keys, summarise: Callable[[str, Summary], Summary | None]) -> Scores:
        """`summarise` takes a protocol's name and its description."""
        further = self.config.eval.further
        found = {name: summarise(name, self.about(name)) for name in (*KNN, *further)}
        samples = self.samples
        scores: Scores = {
            "scoring": scoring,
            "split": "validation" if self.config.data.validation else "test",
            "baseline": "pretrained" if self.config.model.is_pretrained else "untrained",
            "headline": headline(self.config.eval.headline, [name for name in found if found[name]]),
            "images": {"bank": len(samples.bank), "test": len(samples.test), "left_out": samples.left_out},
            "knn": {name: found[name] for name in KNN},
            "linear": None,
            "protocols": further,
        }
        return cast(Scores, {**scores, **{name: found[name] for name in further}})

    def history(self, scoring: Keys, evaluations: list[Evaluation]) -> History:
        """Return the entries of results.json that depend on the scoring."""
        summarise = partial(summaries.of_a_run, evaluations=evaluations, config=self.config, samples=self.samples)
        scores = self.scores(scoring, summarise)
        tasks = after_each_task(evaluations, self.samples, scores["headline"])
        return {
            **scores,
            "alarm": tasks[-1]["alarm"],
            "tasks": tasks,
            "classes": self.samples.classes,
            "groups": self.samples.groups,
            "evaluations": evaluations,
        }
