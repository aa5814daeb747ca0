"""The papers' own figures, for runs that have a paper's full settings."""

from dataclasses import dataclass

from ucl_dist.evaluation.records import Keys, Results
from ucl_dist.experiments.identity import (
    ENCODING,
    FINGERPRINT,
    SCORER,
    TASKS,
    Identity,
    benchmark_name,
    differences,
    experiment,
    scoring_keys,
)
from ucl_dist.experiments.loading import load_config

CASSLE = "cassle_linear"
CASSLE_SETTING = {"epochs": 100}
SPLITS = ("cifar10_split", "cifar100_split", "tinyimagenet_split")
# Cheng et al., Tables 1 and 3: accuracy and forgetting on each of SPLITS, means of three runs.
CHENG = """
supervised            82.87 14.26  61.08 31.23  53.10 33.15
supervised+pnn        82.74 -      66.05 -      64.38 -
supervised+si         85.18 11.39  63.58 27.98  44.96 26.29
supervised+agem       82.41 13.82  59.81 30.08  60.45 24.94
supervised+gss        89.49 7.50   70.78 21.28  70.96 14.76
supervised+der        91.35 5.65   79.52 12.80  68.03 17.74
supervised+multitask  97.77 -      93.89 -      91.79 -
simsiam               90.11 5.42   75.42 10.19  71.07 9.48
simsiam+pnn           90.93 -      66.58 -      62.15 -
simsiam+si            92.75 1.81   80.08 5.54   72.34 8.26
simsiam+der           91.22 4.63   77.27 9.31   71.90 8.36
simsiam+lump          91.00 2.92   82.30 4.71   76.66 3.54
simsiam+atd           91.27 5.02   78.59 8.74   73.99 7.02
simsiam+lump+atd      91.79 1.84   82.52 3.18   76.91 3.00
simsiam+multitask     95.76 -      86.31 -      82.89 -
simsiam+der+atd       91.52 3.23
simsiam+cassle        91.23 2.74
simsiam+cassle+atd    91.35 1.72
barlow                87.72 4.08   71.97 9.45   66.28 8.89
barlow+pnn            87.52 -      57.93 -      48.70 -
barlow+si             90.21 2.03   75.04 7.43   56.96 17.04
barlow+der            88.67 2.41   73.48 7.98   68.56 7.87
barlow+lump           90.31 1.13   80.24 3.53   72.17 2.43
barlow+atd            89.38 3.21   75.65 7.80   70.71 6.95
barlow+lump+atd       91.28 1.93   80.79 3.21   74.75 2.38
barlow+multitask      95.48 -      87.16 -      82.42 -
"""
# Imai et al., supplement, Table 6: Seq-ImageNet-100 by the weight of the coding rate.
IMAI = {1.0: 25.81, 0.0: 23.19}
# Fini et al.: linear accuracy with CaSSLe, on each of CASSLES.
CASSLES = ("cifar100_cassle", "imagenet100_cassle")
FINI = {"byol": (62.2, 66.4), "barlow": (60.4, 68.2), "simclr": (58.3, 68.0), "vicreg": (53.6, 64.8)}
# Stream and test images of the whole datasets.
IMAGES = {
    **dict.fromkeys(("cifar10_split", "cifar100_split", "cifar100_cassle"), (50_000, 10_000)),
    "tinyimagenet_split": (50_000, 5000),
    "imagenet100_seq": (120_000, 5000),
    "imagenet100_cassle": (126_689, 5000),
}
# What may differ from the presets in a run that still has the paper's settings.
FREE = {"seed", "train.precision", TASKS, ENCODING, FINGERPRINT, SCORER, "eval.linear"}


@dataclass(frozen=True)
class Published:
    accuracy: float
    forgetting: float | None
    note: str  # the source, and how its protocol is known to differ


def cheng(benchmark: str, method: str) -> Published | None:
    rows = {name: figures for name, *figures in map(str.split, CHENG.strip().splitlines())}
    figures = rows.get(method, [])[2 * SPLITS.index(benchmark) :]
    if not figures:
        return None
    notes = ["Cheng et al., 2024"]
    if "atd" in method:
        notes.append("they give no lambda, cosine scale or output count, so those are ours")
    elif "cassle" not in method:
        notes.append(
            "their baselines appear to be Madaan et al.'s, at batch 256 and rate 0.03, with forgetting over all T tasks"
        )
    if "pnn" in method:
        notes.append("the width of their columns is unknown")
    if benchmark == "tinyimagenet_split":
        notes.append("their 100 classes may be others")
    return Published(float(figures[0]), None if figures[1] == "-" else float(figures[1]), "; ".join(notes))


def fini(benchmark: str, method: str, protocol: str) -> Published | None:
    objective, _, strategies = method.partition("+")
    if objective not in FINI or strategies != "cassle":
        return None
    notes = ["Fini et al., 2022"]
    if benchmark == "cifar100_cassle":
        notes.append("their code trains the classifier beside the encoder, by SGD")
    elif protocol != CASSLE:
        notes.append(f"their probe is {CASSLE}")
    return Published(FINI[objective][CASSLES.index(benchmark)], None, "; ".join(notes))


def published_for(identity: Identity, results: Results, protocol: str, setting: Keys | None = None) -> Published | None:
    """`identity` also holds the scoring."""
    benchmark = benchmark_name(identity)
    method = identity.method
    images = results["images"]
    if protocol == CASSLE and setting not in (None, CASSLE_SETTING):
        return None
    if results["class_list"] or (sum(images["stream"]), images["test"]) != IMAGES.get(benchmark):
        return None
    if benchmark in (*SPLITS, *CASSLES):
        figure = cheng(benchmark, method) if benchmark in SPLITS else fini(benchmark, method, protocol)
        presets = method.split("+")
        keys = []
    else:
        weight = identity.get("objective.tcr_weight", -1)
        if weight not in IMAI:
            return None
        figure = Published(
            IMAI[weight], None, "Imai et al., 2024, supplement; it does not state its evaluation protocol"
        )
        presets = []
        keys = [f"objective.tcr_weight={weight}"]
    if figure is None:
        return None
    paper = load_config([benchmark, *presets], keys)
    same = differences({**experiment(paper), **scoring_keys(paper)}, identity).keys() <= FREE
    return figure if same and protocol.removeprefix("cassle_") == paper.eval.headline else None
