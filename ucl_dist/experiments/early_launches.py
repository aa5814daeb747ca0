"""What a user had changed in a run that has no record of that. It is worked out from today's presets."""

from contextlib import suppress
from functools import cache

from ucl_dist.config.presets import PRESETS, kind, own_keys, preset_layers
from ucl_dist.config.schema import DEFAULTS
from ucl_dist.config.text import flatten
from ucl_dist.evaluation.records import Keys
from ucl_dist.experiments.identity import PAPER, Identity, benchmark_name, differences, experiment, scoring_keys
from ucl_dist.experiments.loading import resolve
from ucl_dist.experiments.record import Launch, Record
from ucl_dist.runtime.errors import UserError

SIZES = [None, *(name for name in PRESETS if kind(name) == "sizes")]


def launch_of(record: Record) -> Launch:
    """Return the recorded launch, or else the one with the fewest changes that gives the run."""
    if record["launch"]:
        return record["launch"]
    identity = Identity({**record["identity"], **record["scoring"]})
    methods = [name for name in identity.method.split("+") if name in PRESETS]
    # A strategy may bring an objective's preset of its own, and another strategy.
    brings_more = any(own_keys(name).keys() & {"goes_with", "include"} for name in methods[1:])
    choices = [methods, methods[1:], methods[:2], methods[1:2]] if brings_more else [methods]
    mode = () if identity.get(PAPER) else (f"stream.mode={identity['stream.mode']}",)
    launches: list[Launch] = []
    for size, chosen in ((size, chosen) for size in SIZES for chosen in choices):
        used, written = _preset((_benchmark(identity), *chosen, *filter(None, [size])), mode)
        changes = [key for key, (_, value) in differences(used, identity).items() if written.get(key, ...) != value]
        launches.append({"size": size, "changes": changes})
    return min(launches, key=lambda launch: len(launch["changes"]))


def _benchmark(identity: Identity) -> str:
    paper = identity.get(PAPER)
    if paper:  # on another dataset, it departs from the paper's first benchmark
        return next(name for name in (benchmark_name(identity), f"cifar100_{paper}") if name in PRESETS)
    return _benchmark_of(identity["data.dataset"], identity["stream.mode"])


@cache
def _benchmark_of(dataset: str, mode: str) -> str:
    plain = {name: preset_layers(name)[-1].keys for name in PRESETS if name.endswith(("_seq", "_split", "quickstart"))}
    own = {name: keys for name, keys in plain.items() if keys.get("data", {}).get("dataset") == dataset}
    if not own:
        return _benchmark_of(DEFAULTS["data.dataset"], mode)
    return min(own, key=lambda name: own[name]["stream"]["mode"] != mode)


@cache
def _preset(presets: tuple[str, ...], overrides: tuple[str, ...]) -> tuple[Keys, Keys]:
    """Return the presets' identity, and their keys as written. Presets that need the user's keys are left out."""
    for count in range(len(presets), 0, -1):
        with suppress(UserError):
            resolved = resolve(presets[:count], overrides)
            written = flatten(resolved.written.model_dump(mode="json"))
            return {**experiment(resolved.config), **scoring_keys(resolved.config)}, written
    return {}, {}
