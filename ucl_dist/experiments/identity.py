"""What makes two runs the same run, and two scores the same score.

A run's identity is everything that can change its weights: the keys in use, the data task by task, and the code of the
methods in use. Its scoring is what can change a score of those weights. Both are flat dicts.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

from ucl_dist.config import Config
from ucl_dist.config.schema import DEFAULTS, OPERATIONAL
from ucl_dist.config.text import Tree, flatten
from ucl_dist.config.usage import ANYTHING
from ucl_dist.data.shards.manifest import Manifest
from ucl_dist.evaluation.records import Keys
from ucl_dist.runtime.errors import listing
from ucl_dist.runtime.storage import digest

# Entries that describe a run, and are never compared.
METHOD = "method"  # its name in tables
JOINT = "joint"  # whether it learns all tasks together
AT_DEFAULT = "at default"  # the options of its methods that have their default
PAPER = "paper"  # a config key, which has chosen among presets and then only names the benchmark
NOTES = (METHOD, JOINT, AT_DEFAULT, PAPER)

TASKS = "data tasks"  # for each, the number of its training images and a hash of them
NAMES = "data names"  # a hash of the classes' names, where they seed the draw of training images
ORDER = "order of strategies"  # in which their hooks run, if there are several
ENCODING = "data encoding"
FINGERPRINT = "data fingerprint"  # of the whole dataset, in a scoring
IMAGES = "data images"  # in a scoring where each seed has its own order: the dataset, however it is cut
SCORER = "eval.revision"  # in a scoring. It rises when a correction changes the scores of the same weights
SCORER_REVISION = 2
PAUSES = "data pauses"  # the tasks before which an online stream ended, if that cut a batch short
SUBSETS = "data subsets"  # how they are drawn, unless that is by class
GATE = "data gate"  # a hash of the labelled images that decide whether an update is accepted
LINEAGE = "lineage"  # of a branch: the keys with which its earlier tasks were trained
PROTOCOL_CODE = "eval.code"  # in a scoring: that of each protocol which is not as it was first released
OF_PROTOCOLS = ("eval.linear", "eval.protocols", "eval.options", PROTOCOL_CODE)  # they add scores, and change none
CODE = "code of "
PATCHES = f"{CODE}patches"  # of the plug-ins that changed the package as they were imported
UNCORRECTED = "began with"  # code that was corrected before methods had revisions
# These only decide which images there are and how they are stored, and that is in TASKS and ENCODING.
IN_THE_DATA = (
    "data.hold_out",
    "data.jpeg_quality",
    "data.skip_unreadable",
    "data.folders",
    "data.keep_panoramas",
    "data.range",
    "data.bands",
    "data.least_white",
)
READING = ("data.read.", "data.read_labelled.", "data.read_guard.")  # and so do the keys of these sections
_DEFAULTS: Keys = json.loads(json.dumps(DEFAULTS))


class Part(NamedTuple):
    """A backbone, a method or a memory policy of a run."""

    kind: str  # as messages name it, such as "memory policy"
    name: str
    code: str

    @property
    def key(self) -> str:
        return f"{CODE}{self.kind} {self.name}"

    @property
    def is_released(self) -> bool:
        return self.code.startswith("revision")


class Stretch(TypedDict):
    """Consecutive tasks that were trained with the same keys."""

    tasks: int  # that were done at its end
    keys: Keys  # those that differ from the run's own. None stands for a key that it lacked


class Identity(dict[str, Any]):
    """The config keys in use, and the entries that the properties read. It is its own JSON."""

    @property
    def method(self) -> str:
        return self[METHOD]

    @property
    def is_joint(self) -> bool:
        return self[JOINT]

    @property
    def is_pretrained(self) -> bool:
        return bool(self["model.pretrained"] or self.get("model.weights_checksum"))

    @property
    def has_memory(self) -> bool:
        return self["memory.policy"] != "none"

    @property
    def precision(self) -> str:
        return self["train.precision"]

    @property
    def tasks(self) -> list[list[Any]] | None:
        """Return the count and the hash of each task's images, unless an early release did not record them."""
        return self[TASKS]

    @property
    def lineage(self) -> list[Stretch]:
        return self.get(LINEAGE, [])

    @property
    def parts(self) -> list[Part]:
        named = [
            (key.removeprefix(CODE), code) for key, code in self.items() if key.startswith(CODE) and key != PATCHES
        ]
        return [Part(words.rpartition(" ")[0], words.rpartition(" ")[2], code) for words, code in named]

    def without(self, *starts: str) -> "Identity":
        """Return a copy without the keys that start with any of these."""
        return Identity({key: value for key, value in self.items() if not key.startswith(starts)})


def split_keys(values: Tree, reads: set[str], labelled: bool) -> tuple[Keys, Keys]:
    """Split a flat config into the keys that can change the weights, and those that can change a score."""
    # With a labelled set apart from the stream, validation images come from that set.
    draws_training = values["data.per_class"] or (values["data.validation"] and not labelled)
    draws_scored = any(values[key] for key in ("data.validation", "eval.bank_per_class", "eval.test_per_class"))
    keys, scoring = {}, {}
    for key, value in values.items():
        if key in OPERATIONAL or key in IN_THE_DATA or key.startswith(READING):
            continue
        if key == "data.split_seed":
            in_weights, in_scores = draws_training, draws_scored
        elif key == "data.validation":
            in_weights, in_scores = not labelled, True
        elif key.startswith("eval."):
            in_weights, in_scores = key in reads, True
        else:
            in_weights, in_scores = True, False
        if in_weights:
            keys[key] = value
        if in_scores:
            scoring[key] = value
    return keys, scoring


def experiment(config: Config) -> Identity:
    """Return the identity, as far as it is known without the data and the device."""
    from ucl_dist.experiments.registry import TABLES, Registry

    registry = Registry(config.plugins)
    values = flatten(config.model_dump(mode="json"))
    keys, _ = split_keys(values, registry.reads(config), config.data.labelled is not None)
    keys.pop("strategies", None)
    keys.update({f"strategies.{name}": "on" for name in config.strategies})
    if len(config.strategies) > 1:
        keys[ORDER] = list(config.strategies)
    for title, name in registry.in_use(config):
        keys[f"{CODE}{TABLES[title][1]} {name}"] = registry.code(title, name)
    if patches := registry.patches(config):
        keys[PATCHES] = f"source {digest([patch.code_digest for patch in patches])[:12]}"

    view_keys = {"views": config.views, **{f"views.groups.{name}": own for name, own in config.views.groups.items()}}
    augmentations = {
        f"{prefix}.augmentations.{name}": part
        for prefix, own in view_keys.items()
        for name, part in own.augmentations.items()
    }
    keys.update({key: "off" if part is None else "on" for key, part in augmentations.items()})
    sections = {
        **{key: part for key, part in augmentations.items() if part is not None},
        "objective": config.objective,
        **{f"strategies.{n}": options for n, options in config.strategies.items()},
    }
    at_default = [
        f"{prefix}.{name}"
        for prefix, options in sections.items()
        for name, field in type(options).model_fields.items()
        if getattr(options, name) == field.default
    ]
    strategies = {name: registry.strategies[name] for name in config.strategies}
    method = registry.objectives[config.objective.name].title(config, strategies)
    method = "+".join([method, *config.views.augmentation_names])
    return Identity({**keys, METHOD: method, JOINT: config.joint, AT_DEFAULT: at_default})


def tasks_of(manifest: Manifest) -> list[list[Any]]:
    return [[entry.count, entry.content[:16]] for entry in manifest.training]


def data_of(keys: Identity, manifest: Manifest) -> Keys:
    """Return what decides the images that a run with these keys trains on."""
    names = {NAMES: digest(manifest.classes)[:16]} if "data.split_seed" in keys else {}
    return {TASKS: tasks_of(manifest), **names}


def identify(config: Config, manifest: Manifest, loader: str, precision: str) -> Identity:
    keys = experiment(config)
    keys.update({**data_of(keys, manifest), ENCODING: manifest.encoding(loader, "train"), "train.precision": precision})
    if keys.get("update.enabled"):
        bank = [entry.content for entry in manifest.entries if entry.split == "bank"]
        keys[GATE] = digest([bank, [path.name for path in config.data.guard]])[:16]
    return keys


def scoring_keys(config: Config) -> Keys:
    from ucl_dist.experiments.registry import Registry

    _, keys = split_keys(flatten(config.model_dump(mode="json")), set(), config.data.labelled is not None)
    codes = {name: Registry(config.plugins).code("PROTOCOLS", name) for name in (*config.eval.further, "knn")}
    own = {name: code for name, code in codes.items() if code != "revision 1"}
    return {**keys, SCORER: SCORER_REVISION, **({PROTOCOL_CODE: own} if own else {})}


def scoring_of(config: Config, manifest: Manifest, loader: str) -> Keys:
    images = {IMAGES: _in_any_order(manifest)} if config.data.class_order == "per_seed" else {}
    return {**scoring_keys(config), FINGERPRINT: manifest.fingerprint, ENCODING: manifest.encoding(loader), **images}


def _in_any_order(manifest: Manifest) -> str:
    """Return a hash of the labelled images, whichever task and split each is in, and of the number of tasks."""
    labels = [label for entry in manifest.entries for label in entry.labels.tolist()]
    return digest([manifest.classes, manifest.tasks, sorted(zip(labels, manifest.image_hashes.tolist(), strict=True))])


def seeded(identity: Identity) -> set[str]:
    """Return the keys in which the seeds of one experiment differ."""
    return {"seed", "data.split_seed"} if identity.get("data.class_order") == "per_seed" else {"seed"}


def identity_hash(identity: Mapping[str, Any]) -> str:
    """Keys at their default are left out, so that a new key or option changes no hash."""
    left_out = {*NOTES, *identity.get(AT_DEFAULT, ())}
    return digest({k: v for k, v in identity.items() if k not in left_out and _DEFAULTS.get(k, ...) != v})[:10]


def differences(
    old: Mapping[str, Any], new: Mapping[str, Any], shared_keys_only: bool = False
) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each key that differs. A key that one of them lacks has its default there.

    With `shared_keys_only`, `new` is an `experiment`, which has neither data nor a resolved precision yet.
    """
    changes = {}
    unequal = {key for key, value in new.items() if old.get(key, ...) != value} | (old.keys() - new.keys())
    for key in sorted(unequal.difference(NOTES)):
        is_unknown = key.startswith(("data ", LINEAGE)) or (key == "train.precision" and new.get(key) == "auto")
        if shared_keys_only and is_unknown:
            continue
        is_new_option = any(key not in a and key in b.get(AT_DEFAULT, ()) for a, b in ((old, new), (new, old)))
        pair = old.get(key, _DEFAULTS.get(key)), new.get(key, _DEFAULTS.get(key))
        if pair[0] != pair[1] and not is_new_option:
            changes[key] = pair
    return changes


def in_words(changes: dict[str, tuple[Any, Any]]) -> list[str]:
    """Return a line for each of `differences(there, now)`."""
    lines = []
    other_parts = any(key.startswith(CODE) and None in pair for key, pair in changes.items())
    for key, (old, new) in changes.items():
        if other_parts and (key == ORDER or key in ANYTHING):
            continue  # a key that only one of the two runs uses stands at its default in the other
        if key == IMAGES:
            continue  # the fingerprint has changed too
        if key == NAMES:
            if old and new and TASKS not in changes:
                lines.append("classes were renamed, and their names decide which images are drawn")
        elif key == TASKS:
            lines += tasks_in_words(old, new)
        elif key == SCORER:
            lines.append("the earlier scores are of a release whose scoring has been corrected")
        elif key == LINEAGE:
            lines.append("the earlier tasks were trained with other keys: one of the two is a branch")
        elif key == GATE:
            lines.append("other labelled images decide whether an update is accepted")
        elif key == PROTOCOL_CODE:
            lines.append("the code of a protocol has changed")
        elif key == FINGERPRINT:
            lines.append("the images that are scored have changed")
        elif key == PATCHES:
            lines.append(f"plug-ins' patches of ucl-dist: {old or 'none'} there, {new or 'none'} now")
        elif key.startswith(CODE):
            if old and new:  # otherwise another line names the method
                how = f"{old} there, {new} now" if new.startswith("revision") else "its source was edited"
                lines.append(f"the {key.removeprefix(CODE)} has changed: {how}")
        else:
            absent = "off" if "on" in (old, new) else "null"
            lines.append(f"{key}: {absent if old is None else old} there, {absent if new is None else new} now")
    return lines


def tasks_in_words(old: list[list[Any]] | None, new: list[list[Any]]) -> list[str]:
    if old is None:
        return ["the dataset's images, labels or tasks have changed"]
    lines = [f"there were {len(old)} tasks, and there are {len(new)}"] if len(old) != len(new) else []
    changed = []
    for task, ((before, old_hash), (now, new_hash)) in enumerate(zip(old, new, strict=False)):
        count = abs(now - before)
        images = "1 image was" if count == 1 else f"{count:,} images were"
        if count:
            changed.append(f"{images} {'added to' if now > before else 'removed from'} task {task}")
        elif old_hash != new_hash:
            changed.append(f"images or labels of task {task} were changed")
    return [*lines, listing(changed)] if changed else lines


def benchmark_name(identity: Identity) -> str:
    name = identity["stream.order"]
    order = {"sequential": "", "blurred": "_bl", "imbalanced": "_im"}.get(name, f"_{name}")
    kind = identity.get(PAPER) or ("seq" if identity["stream.mode"] == "online" else "split")
    tasks = "_data" if identity["data.task_by"] == "random" else ""
    return f"{identity['data.dataset']}_{kind}{tasks}{order}"


def run_name(identity: Identity) -> str:
    return f"{benchmark_name(identity)}-{identity.method}-s{identity['seed']}-{identity_hash(identity)}"


def superseded(identity: Identity) -> list[str]:
    """Return the built-in parts of a run that have been corrected since, each with the run's revision."""
    from ucl_dist.experiments.registry import TITLES, built_in_registry

    marks = [identity[UNCORRECTED]] if UNCORRECTED in identity else []
    for part in identity.parts:
        today = built_in_registry().part(TITLES[part.kind], part.name)
        if part.is_released and today and part.code != f"revision {today.revision}":
            marks.append(f"{part.name} at {part.code}")
    return marks
