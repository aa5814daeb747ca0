"""The one way from an encoder to its scores, with the store that keeps them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

from torch import nn

from ucl_dist.data.samples import Samples
from ucl_dist.engine.encoding import Encoding
from ucl_dist.evaluation.features import Features, has_task_networks
from ucl_dist.evaluation.metrics import headline
from ucl_dist.evaluation.protocols.protocol import RIGHT, Entries, Protocol
from ucl_dist.evaluation.records import Measured
from ucl_dist.evaluation.unlabelled import describe
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.storage import digest, read_json, write_json

FORMAT = 1  # of a file in the store


@dataclass(frozen=True)
class Subject:
    """An encoder to score. It is loaded only if a score is missing."""

    load: Callable[[], nn.Module]
    checksum: str | None  # None for one that was not saved, whose scores are then not stored


class Scorer:
    """Measures an encoder under each protocol, unless the store has that score of that encoder on that data."""

    def __init__(
        self,
        encoding: Encoding,
        samples: Samples,
        protocols: Mapping[str, Protocol],
        keys: Mapping[str, object],
        store: Path,
        poll: Callable[[], None] = lambda: None,
    ) -> None:
        """`keys` has, for each protocol, all that its scores depend on besides the encoder. kNN comes last."""
        if not samples.classes and len(protocols) > 1:
            raise UserError(f"The protocol {next(iter(protocols))} needs a labelled set: name one in data.labelled.")
        self.encoding = encoding
        self.samples = samples
        self.protocols = protocols
        self._keys = keys
        self._store = store
        self._poll = poll
        self._start: Features | None = None  # which keeps its features of the test images

    def score(self, subject: Subject, start: Subject, seen: int) -> Measured:
        """Score an encoder that has learned `seen` tasks. At 0 it is the starting encoder itself."""
        if not self.samples.classes:
            network = subject.load()
            ids = self.samples.train[max(0, seen - 1)]
            return describe(network, start.load() if seen else network, self.encoding, ids, self._poll)
        first = start if seen else subject
        self._start = self._start or Features(first.load, self.encoding, self.samples, 0, poll=self._poll)
        features = self._start
        if seen:
            features = Features(subject.load, self.encoding, self.samples, seen, self._start, self._poll)
        entries: Entries = {}
        for name in self.protocols:
            key = digest([subject.checksum, start.checksum, seen, self._keys[name]])[:24]
            entries |= self._entries(name, features, self._store / f"{name}-{key}.json", subject.checksum is not None)
        self._start.release(start.load)
        rights = {key.removeprefix(RIGHT): entries.pop(key) for key in list(entries) if key.startswith(RIGHT)}
        wanted = self.encoding.config.eval.headline
        if wanted not in rights and entries.get(wanted):
            raise UserError(f"eval.headline={wanted}: that protocol does not say which test images it gets right.")
        return cast(Measured, {**entries, "right": rights[headline(wanted, rights) or ""]})

    def _entries(self, name: str, features: Features, file: Path, is_stored: bool) -> Entries:
        ranks = self.encoding.ranks
        stored = ranks.on_main(lambda: read_json(file, FORMAT)["entries"] if is_stored and file.exists() else None)
        if stored is not None:
            return stored
        if name != "knn" and has_task_networks(features.network):
            return {name: None}
        features.scratch = file.with_suffix(".safetensors")
        entries = self.protocols[name].entries(name, features)
        return ranks.on_main(partial(_finish, entries, features.scratch, file if is_stored else None))


def _finish(entries: Entries, scratch: Path, file: Path | None) -> Entries:
    if file:
        write_json(file, {"format": FORMAT, "entries": entries})
    scratch.unlink(missing_ok=True)
    return entries
