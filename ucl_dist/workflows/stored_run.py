"""A saved run's config, and the data to use its encoders on. No plug-in is imported unless the caller names it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ucl_dist.config import Config
from ucl_dist.config.schema import DEFAULTS
from ucl_dist.config.text import Tree, flatten
from ucl_dist.config.validation import validated
from ucl_dist.data.samples import Samples, select
from ucl_dist.data.shards.build import prepare
from ucl_dist.data.shards.manifest import Manifest
from ucl_dist.data.shards.prepared import Prepared
from ucl_dist.data.sources.layouts import layout_of
from ucl_dist.data.views.pixels import Pixels
from ucl_dist.engine.encoding import Encoding
from ucl_dist.engine.ranks import Ranks, cores_per_rank
from ucl_dist.experiments import migrations
from ucl_dist.experiments.encoder_files import exported_hashes, run_of
from ucl_dist.experiments.identity import ENCODING, FINGERPRINT, data_of, superseded
from ucl_dist.experiments.registry import Registry
from ucl_dist.experiments.runs import Run
from ucl_dist.experiments.stored_keys import stored_stack
from ucl_dist.runtime.errors import UserError, listing, unknown

log = logging.getLogger(__name__)

MAY_CHANGE = ("data.", "eval.", "train.device", "train.precision")


def stored_config(
    run: Run,
    on: str | None = None,
    overrides: Sequence[str] = (),
    plugins: Sequence[Path] = (),
    may_change: tuple[str, ...] = MAY_CHANGE,
) -> Config:
    """The run's config without its methods. `on` replaces its data with one task of all of a dataset."""
    record = run.record()
    registry = Registry(plugins)
    identity = record["identity"]
    manifest = run.manifest()
    as_read = manifest.settings if manifest else run.config_tree()["data"]
    reading = {f"data.{key}": as_read.get(key) for key in ("range", "bands")}
    own: Tree = {
        **reading,
        "memory.policy": "none",
        "data.download": "false",
        "train.device": "auto",
        "train.precision": _precision(run),
    }
    if identity.is_joint:
        own["stream.order"] = "iid"
    loader = record["starts"][-1]["loader"]
    if on:
        own.update((key, value) for key, value in DEFAULTS.items() if key.startswith("data."))
        other = keys_to_score_on(on, plugins)
        own.update(other)
        own.update(reading if "data.root" in other else {})  # as the run's own images were read
        own["data.keep_panoramas"] = run.keeps_panoramas
        own.update({key: identity[key] for key in ("data.size", "data.max_side")})
        own["data.least_white"] = manifest.white if manifest and manifest.is_deep else 0
    elif loader == "direct" or record["scoring"][ENCODING] != "exact":
        own["data.loader"] = loader  # the other one might give other pixels
    tree = stored_stack(run, own, overrides, may_change).tree
    config = validated(
        Config, {**tree, "objective": {"name": identity["objective.name"]}, "strategies": {}, "plugins": []}
    )
    data = config.data if on else run.data_as_read(config.data)
    if data.dataset in registry.datasets:  # a plug-in's is asked for only when it is to be read
        data = registry.with_layout(data)
    return config.model_copy(update={"data": data})


def keys_to_score_on(on: str, plugins: Sequence[Path]) -> Tree:
    """Return the keys that read a named dataset, or a user's labelled images, as one task."""
    names = [name for name in Registry(plugins).datasets if name != DEFAULTS["data.dataset"]]
    if on in names:
        return {"data.dataset": on, "data.tasks": 1}
    if not Path(on).expanduser().exists():
        raise unknown("dataset or folder", on, names)
    return {"data.dataset": DEFAULTS["data.dataset"], "data.root": on, "data.tasks": 1}


def _precision(run: Run) -> str:
    """A run that asked for fp32 or fp64 keeps it. Any other takes the precision that suits the device at hand."""
    trained = run.identity()["train.precision"]
    was_asked_for = trained == "fp64" or trained == flatten(run.config_tree()).get("train.precision") == "fp32"
    return trained if was_asked_for else "auto"


def note_revisions(run: Run) -> None:
    marks = superseded(run.identity())
    if marks:
        log.warning("%s was trained with %s, which has been corrected since.", run.path, listing(marks))


def needs_plugin(run: Run | None, reason: str) -> UserError:
    return run.needs_plugin(reason) if run else UserError(f"{reason} Loading runs no code, so name it: --plugin FILE.")


@dataclass(frozen=True)
class Opened:
    """A dataset, ready for saved encoders."""

    prepared: Prepared
    samples: Samples
    encoding: Encoding


@contextmanager
def opened(run: Run | None, config: Config, own_data: bool) -> Iterator[Opened]:
    """Open the run's own data or another dataset. Without a run, it is for the config's starting weights."""
    if config.data._layout is None:
        raise needs_plugin(run, f"The dataset {config.data.dataset} is a plug-in's.")
    ranks = Ranks(config.train)
    owner = run if own_data else None

    def check(manifest: Manifest) -> None:
        if owner:
            _check_training_images(owner, config, manifest)

    def hashes() -> np.ndarray | None:
        if run is None:
            return _hashes_behind(config)
        return _stored_inheritance(run) if owner or layout_of(data).official else trained_hashes(run)

    past = owner.past(may_grow=False) if owner else None
    data = past.before(config.data) if past else config.data
    prepared = ranks.on_main(lambda: prepare(data, before_replacing=check))
    check(prepared.manifest)
    samples = select(
        prepared.manifest, config, migrations.drawing(owner.record() if owner else None), ranks.on_main(hashes)
    )
    if not samples.classes:
        raise UserError("This needs labels, and there are none. Name a labelled set with data.labelled=, or --on.")
    if samples.left_out:
        log.warning("%s", samples.left_out_in_words())
    if owner:
        _check_scored_images(owner, prepared, samples)
    with closing(Pixels(prepared, ranks.device, config.data.workers or cores_per_rank())) as pixels:
        yield Opened(prepared, samples, Encoding(config, pixels, ranks))


def inherited_hashes(run: Run, config: Config) -> np.ndarray | None:
    """Return the hashes of the images that the starting weights were trained on, if a run or an export knows them."""
    return _stored_inheritance(run) if run.inherited.exists() else _hashes_behind(config)


def _hashes_behind(config: Config) -> np.ndarray | None:
    file = config.model.weights
    if file is None:
        return None
    parent = run_of(file)
    return trained_hashes(parent) if parent else exported_hashes(file, config.model.weights_checksum or "")


def _stored_inheritance(run: Run) -> np.ndarray | None:
    return np.load(run.inherited, allow_pickle=False) if run.inherited.exists() else None


def trained_hashes(run: Run) -> np.ndarray | None:
    """Return the hashes of the pixels and of the files that the run, and any run before it, was trained on.

    A run of an earlier release has no record of them, so they come from its dataset if that is still there.
    """
    config = stored_config(run)
    manifest = run.manifest()
    if manifest is None and config.data._layout:
        with suppress(UserError):
            manifest = prepare(config.data, before_replacing=partial(_check_training_images, run, config)).manifest
    if manifest is None or not manifest.has_hashes:
        log.warning("%s has no record of its images, so copies of them in other data will be scored.", run.path)
        return None
    inherited = _stored_inheritance(run)
    own = manifest.hashes_of(_trained_ids(run, manifest))[1]
    return np.unique(own if inherited is None else np.concatenate([own, inherited]))


def _trained_ids(run: Run, manifest: Manifest) -> np.ndarray:
    return np.concatenate(select(manifest, stored_config(run), migrations.drawing(run.record()), as_given=True).train)


def _check_training_images(run: Run, config: Config, manifest: Manifest) -> None:
    record = run.record()
    identity = record["identity"]
    same = all(identity.get(key) == value for key, value in data_of(identity, manifest).items())
    if not same and record["scoring"][FINGERPRINT] != manifest.fingerprint:
        raise UserError(
            f"{config.data.source}, read with these data keys, does not hold the images and tasks that the run had.\n"
            "Point data.root at those, or score on other data with --on."
        )


def _check_scored_images(run: Run, prepared: Prepared, samples: Samples) -> None:
    record = run.record()
    if np.isin(samples.test, _trained_ids(run, prepared.manifest)).any():
        raise UserError(
            "These data keys would score images that the run trained on. Set data.validation when you train."
        )
    own = run.results()["scoring"] if run.finished else record["scoring"]
    if prepared.manifest.fingerprint != own[FINGERPRINT]:
        log.warning("The images that are scored have changed since the run's own results.")
    encoding = prepared.manifest.encoding(prepared.loader)
    if encoding != own[ENCODING]:
        log.warning(
            "The run's pixels were %s and these are %s, so scores will differ a little.", own[ENCODING], encoding
        )
