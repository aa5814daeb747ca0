"""Everything that is known about earlier stored formats. All other code sees only today's.

Files are upgraded as they are read, and rewritten only when their run is started again. Earlier shard manifests and
tickets only lack entries that have defaults.
"""

from collections.abc import Iterator, Set
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ucl_dist.config import Config
from ucl_dist.config.layering import Stack
from ucl_dist.config.presets import PRESETS, Layer, own_keys
from ucl_dist.config.schema import DEFAULTS
from ucl_dist.config.text import Tree
from ucl_dist.config.usage import ANYTHING, PREDICTOR, PROJECTOR, unused_keys
from ucl_dist.config.validation import validated
from ucl_dist.data.samples import SubsetSampler, by_class, grouped
from ucl_dist.evaluation.change import COLLAPSED, has_collapsed
from ucl_dist.evaluation.metrics import mean, with_papers_forgetting
from ucl_dist.evaluation.records import ACCURACY, EncoderScores, Keys, Results
from ucl_dist.experiments import identity as ids
from ucl_dist.experiments.identity import (
    CODE,
    ENCODING,
    FINGERPRINT,
    JOINT,
    METHOD,
    NAMES,
    ORDER,
    PAPER,
    PAUSES,
    SUBSETS,
    TASKS,
    UNCORRECTED,
    Identity,
)
from ucl_dist.experiments.record import FORMAT, Record, new_record, with_marks, with_subsets
from ucl_dist.models.description import Description, Methods, Network, Preprocessing
from ucl_dist.runtime.seeds import generator
from ucl_dist.runtime.storage import digest, read_text

if TYPE_CHECKING:
    from ucl_dist.experiments.registry import Registry

Stored = dict[str, Any]  # a file's JSON in an earlier format

# Format 1 drew subsets over the whole dataset. A run keeps its images, and is not averaged with runs that have others.
OVER_ALL_CLASSES = "drawn over all classes"
TEXT = "text "  # format 1 knew plug-ins only by hashes of their whole text
# The names and the words of the protocols that format 1 of `eval`'s files knew by their titles.
PROBES = {
    "linear probe": ("linear", "Logistic regression with C=1"),
    "CaSSLe's probe": ("cassle_linear", "{epochs} epochs of SGD at {lr} on augmented images"),
    "k-means clustering": ("kmeans", "k-means clusters, matched to the classes"),
    "agglomerative clustering": (
        "agglomerative",
        "Average-linkage clusters by cosine distance, matched to the classes",
    ),
    "spectral clustering": ("spectral", "Spectral clusters by cosine distance, matched to the classes"),
}
# The parts that format 1 had built in, and the keys that they read.
FORMAT_1_PARTS: dict[str, dict[str, tuple[str, ...]]] = {
    "objective": {
        **dict.fromkeys(("mcc", "mcc_loo", "emp_ssl", "scale", "barlow", "simclr", "vicreg"), PROJECTOR),
        **{"simsiam": PREDICTOR, "byol": PREDICTOR, "supervised": ()},
    },
    "strategy": {
        **dict.fromkeys(("multitask", "pnn", "lump", "replay", "gss", "der", "agem", "si"), ()),
        "cassle": ("model.projector_hidden",),
        "atd": (),
    },
    "memory policy": {
        **dict.fromkeys(("reservoir", "fifo", "per_task", "by_strategy"), ()),
        **{"similarity": ("memory.momentum", "memory.views"), "psa": ("eval.crop",)},
    },
    "backbone": {
        "resnet18": ("model.stem", "model.width", "model.blocks", "model.zero_residual"),
        **dict.fromkeys(("torchvision/", "timm/"), ()),
    },
}


def record(stored: Stored, config: Tree) -> Record:
    """Upgrade run.json. `config` is the run's config.yaml, as text."""
    old = dict(stored) if stored["format"] > 1 else _record_in_format_2(stored, config)
    identity = Identity(old["identity"])
    if stored["format"] < 3 and identity["model.backbone"].startswith("torchvision/squeezenet"):
        identity["model.args.num_classes"] = 1000  # it kept its classifier
    identity[METHOD] = _whole_name(identity)
    is_from_format_1 = old.pop("began_in_format", None) == 1
    old.update(subsets=OVER_ALL_CLASSES if is_from_format_1 else None, marks_its_start=not is_from_format_1)
    old.update(uncorrected=old.pop(UNCORRECTED, None), format=FORMAT)
    new = cast(Record, {**new_record(old["id"], identity, old["scoring"]), **old})
    return {**new, "identity": with_marks(identity, new), "scoring": with_subsets(new["scoring"], new)}


def _whole_name(identity: Identity) -> str:
    """Return the name that the run recorded, with any strategy that release 0.5 left out of a recipe's name."""
    head = identity.method.partition("+")[0]
    brought = own_keys(head).get("strategies") if head in PRESETS else None
    if not brought or head == identity["objective.name"]:
        return identity.method
    strategies = [part.name for part in identity.parts if part.kind == "strategy"]
    return "+".join([head, *(name for name in identity.get(ORDER, strategies) if name not in brought)])


def _record_in_format_2(stored: Stored, config: Tree) -> Stored:
    old = dict(stored["identity"])
    fingerprint = old.pop("data fingerprint")
    texts = old.pop("plug-in source")
    strategies = [key.split(".")[1] for key in old if key.startswith("strategies.") and key.count(".") == 1]
    # The identity lost the order of the hooks. Built-in strategies came first, and then plug-ins as in the config.
    in_order = dict.fromkeys([*FORMAT_1_PARTS["strategy"], *config.get("strategies", {}), *strategies])
    strategies = [name for name in in_order if name in strategies]
    joint = old["stream.order"] == "iid" or "multitask" in strategies

    code = {}
    reads = {"data.hold_out"}
    for kind, name in _parts(old, strategies):
        built_in = FORMAT_1_PARTS[kind].get(name)
        code[f"{CODE}{kind} {name}"] = TEXT + " ".join(texts) if built_in is None else "revision 1"
        reads.update(ANYTHING if built_in is None else built_in)

    old.update((key, DEFAULTS[key]) for key in unused_keys({**DEFAULTS, **old}, reads, joint) if key in old)
    old = {key: list(value) if isinstance(value, tuple) else value for key, value in old.items()}
    data = config.get("data", {})
    keys, scoring = ids.split_keys(old, reads, labelled=data.get("labelled") is not None)
    identity = {**keys, **code, TASKS: None, METHOD: _method(old, strategies), JOINT: joint}
    if len(strategies) > 1:
        identity[ORDER] = strategies
    upgraded = {"format": 2, "id": ids.identity_hash(stored["identity"]), "starts": stored["starts"], "plugins": []}
    # Before 0.3.0 there was no such key, and copies were always kept.
    upgraded.update(began_in_format=1, keeps_copies=data.get("keep_copies", "true") == "true")
    # In 0.1.0, ATD's outputs shrank while they waited. Such a run may go on, as 0.2.0 promised, and stays marked.
    if "atd" in strategies and stored["starts"][0]["versions"]["ucl-dist"] == "0.1.0":
        upgraded[UNCORRECTED] = "atd of release 0.1.0"
    scoring.update({FINGERPRINT: fingerprint, ENCODING: old[ENCODING]})
    return {**upgraded, "identity": identity, "scoring": scoring}


def _parts(old: Keys, strategies: list[str]) -> Iterator[tuple[str, str]]:
    yield "backbone", "".join(old["model.backbone"].partition("/")[:2])
    yield "objective", old["objective.name"]
    yield from (("strategy", name) for name in strategies)
    if old["memory.policy"] != "none":
        yield "memory policy", old["memory.policy"]


def _method(old: Keys, strategies: list[str]) -> str:
    if old["objective.name"] == "simsiam" and old.get("strategies.replay.memory_only"):
        return "+".join(["minred", *(name for name in strategies if name != "replay")])
    return "+".join([old["objective.name"], *strategies])


def results(stored: Stored, run: Record) -> Results:
    """Upgrade results.json, of the run whose record is `run`."""
    old = stored if stored["format"] >= 3 else _results_in_format_3(stored, run)
    start = old["evaluations"][0]
    paper = run["identity"].get(PAPER)  # release 0.5 had one formula of forgetting for all papers
    knn = {name: summary and with_papers_forgetting(summary, paper, start) for name, summary in old["knn"].items()}
    linear = old.get("linear") and with_papers_forgetting(_probe("linear probe", old["linear"]), paper, start)
    today = {"format": FORMAT, "knn": knn, "linear": linear, "protocols": ["linear"] if linear else [], "verdicts": []}
    return cast(Results, {**old, **today})


def encoder_scores(stored: Stored, run: Record) -> EncoderScores:
    """Upgrade a file of `ucl-dist eval`. Before release 0.5 it lacked some settings, and averaged probes otherwise."""
    is_recent = "baseline" in stored
    probes = {
        PROBES[title][0]: _probe(title, one) for title, one in stored["probes"].items() if is_recent or stored["on"]
    }
    knn = {name: summary and {"mean_over": "images", **summary} for name, summary in stored["knn"].items()}
    if not is_recent and not stored["on"]:
        knn = {}
    baseline = "pretrained" if run["identity"].is_pretrained else "untrained"
    today = {"knn": knn, "linear": None, **probes, "protocols": list(probes), "scoring": {}}
    return cast(EncoderScores, {"baseline": baseline, **stored, **today})


def is_scored_on(scores: EncoderScores, target: str) -> bool:
    """Before release 0.5, `eval --on` recorded only a folder's name."""
    return scores["on"] == target or (scores["format"] == 1 and scores["on"] == Path(target).name)


def _probe(title: str, summary: Stored) -> Any:
    setting = {"epochs": summary["epochs"]} if "epochs" in summary else {}
    about = {"words": PROBES[title][1].format_map(summary), "measure": ACCURACY, "setting": setting}
    return {"forgetting": None, "mean_over": "images", **summary, **about}


def _results_in_format_3(stored: Stored, run: Record) -> Stored:
    start, *later = stored["evaluations"]
    rows = [one for one in later if one["row"] is not None]
    tasks = [
        {
            "name": str(one["row"]),
            "accuracy": mean(one[stored["headline"]]),
            "effective_rank": one["effective_rank"],
            "alarm": COLLAPSED if has_collapsed(one, start) else None,
            **dict.fromkeys(("from_start", "from_last", "lost_most", "drift")),
        }
        for one in rows
    ]
    over = "tasks" if len(start[stored["headline"]]) > 1 else "images"
    return {
        "scoring": run["scoring"],
        **_with_backward_crops(stored, run),
        "linear": None,
        "knn": {name: knn and {**knn, "mean_over": over} for name, knn in stored["knn"].items()},
        "format": 3,
        "baseline": "pretrained" if run["identity"]["model.pretrained"] else "untrained",
        "alarm": tasks[-1]["alarm"],
        "tasks": tasks,
        "groups": None,
        "idle": [],
    }


def position(state: Stored, run: Record) -> Stored:
    """Upgrade a checkpoint's record of how far it had come."""
    old = dict(state["position"])
    if state["format"] == 1:
        old.update(iterations=old.pop("ticks"), scoring=run["scoring"])
    return old if state["format"] >= 3 else _with_backward_crops(old, run)


def _with_backward_crops(counts: Stored, run: Record) -> Stored:
    """Before format 3 they were not counted. They are the steps' crops, unless a method took side gradients."""
    is_known = all(part.is_released and part.name not in ("agem", "gss") for part in run["identity"].parts)

    def counted(entry: Stored) -> Stored:
        return {**entry, "backward_crops": entry["crops"] if is_known else None}

    return {**counted(counts), "evaluations": [counted(one) for one in counts["evaluations"]]}


def lacks_statistics(header: Stored) -> bool:
    """Before format 3, a run's starting encoder was saved without BatchNorm statistics of the training views."""
    return header["format"] < 3


def encoder(header: Stored, name: str, tensors: Set[str], tree: Tree, run: Record, registry: "Registry") -> Description:
    """Describe a run's encoder from before format 4 as the run trained it. `tree` is the run's config."""
    from ucl_dist.experiments.registry import TITLES
    from ucl_dist.models.backbones import build_backbone

    identity = run["identity"]
    from_plugins = [(TITLES[one.kind], one.name) for one in identity.parts if one.code.startswith(("source ", TEXT))]
    config = validated(Config, {**tree, "objective": {"name": ""}, "strategies": {}})
    knows_tasks = config.stream.mode == "offline" and not identity[JOINT]
    network = Network.of(config, blank=True)
    is_replaced = header.get("replaced")
    if is_replaced is None and network.is_among(registry.backbones):  # at first, only the tensors' names showed it
        is_replaced = not tensors <= build_backbone(registry.backbone(network.model), network).state_dict().keys()
    started = int(name.removeprefix("task-")) + 1 if name.startswith("task-") and knows_tasks else 0
    methods = Methods.of(tree, header.get("classes", 2), header.get("tasks", max(1, started)), started)
    return Description.of(config, None, from_plugins, methods if is_replaced else None)


def export(record: Stored, script: str) -> Description:
    """Describe an export of format 2. Only the text of its load.py shows a ResNet's normalisation and activation."""
    keys = Stack()
    keys.set(record["network"], Layer("the export", "weights", {}))
    model = keys.tree["model"]
    if model["backbone"] == "resnet18":
        model["norm"] = "group" if "torch.nn.GroupNorm(" in script else "batch"
        model["activation"] = "mish" if "torch.nn.Mish(" in script else "relu"
    preprocessing = {name: record[name] for name in Preprocessing.model_fields if name in record}
    return validated(Description, {"preprocessing": preprocessing, "network": {"model": model, "size": record["size"]}})


def config_tree(tree: Tree) -> Tree:
    """Upgrade config.yaml. It has no version of its own, since users edit it."""
    tree.get("data", {}).pop("keep_copies", None)
    return tree


def as_today(run: Record, config: Config, today: Identity, scoring: Keys | None) -> Identity:
    """Return a run's identity, with today's entries in the place of format 1's where they mean the same."""
    stored = Identity(run["identity"])
    stored.pop(SUBSETS, None)
    stored.pop(UNCORRECTED, None)
    if config.run_dir:  # any other command asks for the unbroken run
        stored.pop(PAUSES, None)
    for key, code in stored.items():
        if key.startswith(CODE) and code.startswith(TEXT) and key in today and _text_of(key, config) in code.split():
            stored[key] = today[key]
    if stored[TASKS] is None and scoring and scoring[FINGERPRINT] == run["scoring"][FINGERPRINT]:
        stored.update((key, today[key]) for key in (TASKS, NAMES) if key in today)
        if scoring[ENCODING] == stored[ENCODING]:
            stored[ENCODING] = today[ENCODING]
    return stored


def _text_of(key: str, config: Config) -> str | None:
    """Return the hash of the plug-in file that now defines a part."""
    from ucl_dist.experiments.registry import TITLES, Registry

    kind, _, name = key.removeprefix(CODE).rpartition(" ")
    plugin = Registry(config.plugins).plugin_of(TITLES[kind], name)
    return digest(read_text(plugin.path)) if plugin else None


def drawing(run: Record | None) -> SubsetSampler:
    return _over_all_classes if run and run["subsets"] == OVER_ALL_CLASSES else by_class


def _over_all_classes(
    ids: np.ndarray, groups: np.ndarray, tasks: np.ndarray, names: list[str], seed: int, purpose: str
) -> list[np.ndarray]:
    return grouped(generator(seed, purpose).permutation(ids), groups)
