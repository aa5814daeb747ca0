"""Runs gathered into groups that differ in nothing but the seed, each benchmark's under one protocol."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ucl_dist.evaluation.metrics import (
    CASSLE,
    CASSLE_EPOCHS,
    LINEAR,
    PROBES,
    PROTOCOLS,
    headline,
    summaries,
    with_papers_forgetting,
)
from ucl_dist.experiments.identity import (
    ENCODING,
    FINGERPRINT,
    IMAGES,
    NAMES,
    NOTES,
    PAPER,
    SCORER,
    TASKS,
    Identity,
    differences,
    identity_hash,
    method_name,
    split_keys,
)
from ucl_dist.experiments.migrations import SUBSETS, marked
from ucl_dist.experiments.runs import Results, Run, target_of
from ucl_dist.experiments.tuning_record import read_choices
from ucl_dist.reporting.groups import Group, by_benchmark
from ucl_dist.reporting.published import published_for
from ucl_dist.reporting.published_names import entitle
from ucl_dist.reporting.row_names import name_all
from ucl_dist.reporting.summary import protocol_words
from ucl_dist.runtime.errors import UserError

log = logging.getLogger(__name__)

Entry = tuple[Run, Identity, Results | None]  # one score of a run, with all that it depends on

HAS_PROBE = "eval.linear"  # it adds scores and changes none, so it sets no benchmark apart
OF_KNN = ("eval.k", "eval.temperature", "eval.headline", HAS_PROBE)  # no probe depends on these


def compare(
    runs: Sequence[Run], protocol: str | None = None, on: str | None = None, validation_only: bool = False
) -> list[Group]:
    """With `on`, the scores are those that `ucl-dist eval --on` left for each run's last encoder."""
    entries: list[Entry] = []
    for run in runs:
        try:
            entries += [(run, _over_orders(keys), scores) for keys, scores in _scored(run, on and target_of(on))]
        except UserError as error:
            log.warning("Left out %s: %s", run.path, error)

    if validation_only:
        entries = [entry for entry in entries if entry[1].get("data.validation") and _is_current(entry[0], entry[2])]
        if not entries:
            return []

    groups = _grouped(entries)
    if not groups:
        raise UserError(
            f"No run here has been scored with `ucl-dist eval --on {on}`." if on else "There are no runs here."
        )
    name_all(groups)
    groups.sort(key=lambda group: (group.benchmark, group.method))
    for same in by_benchmark(groups):
        _take_scores([group for group in same if group.results], protocol, with_published=not on)
    entitle(groups)
    return sorted(groups, key=lambda group: (group.benchmark, group.sort_key))


def _grouped(entries: list[Entry]) -> list[Group]:
    """Runs are compared in full only where they agree on every key that all of their method's runs have."""
    by_method = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: entry[2] is None):
        by_method[method_name(entry[1])].append(entry)
    groups: list[Group] = []
    choices_in = cache(read_choices)
    for same in by_method.values():
        common = sorted(set(same[0][1]).intersection(*(identity for _, identity, _ in same)) - {"seed", *NOTES})
        alike: dict[tuple[Any, ...], list[Group]] = defaultdict(list)
        for run, identity, results in same:
            seed = identity.pop("seed")
            near = alike[
                tuple(str(value) if isinstance(value, list | dict) else value for value in map(identity.get, common))
            ]
            group = next((group for group in near if not differences(group.identity, identity)), None)
            if group is None:
                group = Group(identity, dataset=run.record()["starts"][0]["dataset"])
                near.append(group)
                groups.append(group)
            if seed in group.seeds:
                log.warning("Left out %s: another folder holds the same run.", run.path)
                continue
            group.seeds.append(seed)
            group.runs.append(run)
            if not identity.get("data.validation") and group.choice is None:
                group.choice = next((one for one in choices_in(run.path.parent) if one.is_for(run.identity())), None)
            group.results += [results] if results else []
    return groups


def _over_orders(identity: Identity) -> Identity:
    """Where each seed has its own class order, leave out all that follows from the seed."""
    if IMAGES not in identity:
        return identity
    return {**_without(identity, IMAGES, "data.split_seed"), FINGERPRINT: identity[IMAGES]}


def _take_scores(groups: list[Group], protocol: str | None, with_published: bool) -> None:
    """A row that lacks the benchmark's protocol stays empty, and does not take another."""
    names = (*PROTOCOLS, *PROBES)
    defined = {name: any(summaries(group.results[0])[name] for group in groups) or None for name in names}
    # CaSSLe's rate is the objective's, and its epochs are the column's.
    epochs = max((_epochs(summaries(one)[CASSLE]) for group in groups for one in group.results), default=0)
    for group in groups:
        name = protocol or headline(group.identity["eval.headline"], defined)
        if name is None:
            group.protocol = "accuracy needs labels"
            continue
        first = group.results[0]
        scores = [summaries(results)[name] for results in group.results]
        words = {protocol_words(name, one, first["split"]) for one in scores if one}
        if None in scores or len(words) > 1 or (name == CASSLE and _epochs(scores[0]) < epochs):
            group.protocol = _why_missing(name, first)
        else:
            group.scores = [  # an earlier release stored one formula for all papers
                with_papers_forgetting(one, group.identity.get(PAPER), results.get("evaluations", [{}])[0])
                for one, results in zip(scores, group.results, strict=True)
            ]
            group.protocol = f"{name} {words.pop()}"
            is_comparable = with_published and not group.idle and (name != CASSLE or epochs == CASSLE_EPOCHS)
            group.published = published_for(group.identity, first, name) if is_comparable else None


def _is_current(run: Run, results: Results | None) -> bool:
    """Whether these are of the scoring that was last asked for."""
    return results is None or differences(results["scoring"], run.results()["scoring"]).keys() <= {HAS_PROBE}


def _epochs(probe: dict[str, Any] | None) -> int:
    return (probe or {}).get("epochs", 0)


def _why_missing(protocol: str, results: Results) -> str:
    if results["knn"]["all_classes"] is None:
        return f"{protocol} is undefined" + (", since each task has a network of its own" * bool(results["headline"]))
    option = {LINEAR: "--linear", CASSLE: "--cassle"}.get(protocol)
    return f"{protocol} needs the same `ucl-dist eval {option}` of every run" if option else f"{protocol} is undefined"


def _scored(run: Run, on: str | None) -> Iterator[tuple[Identity, Results | None]]:
    """Each score of a run, with all that it depends on. The fingerprint of the whole dataset stands for the tasks."""
    record = run.record()
    identity = {key: value for key, value in record["identity"].items() if key not in (TASKS, NAMES)}
    evaluations = run.last_evaluations()
    if on is None and not run.finished:
        yield {**identity, **_without(record["scoring"], HAS_PROBE)}, None
    elif on is None:
        evaluations = [one for one in evaluations if not one["on"]]
        stored = sorted(run.all_results(), key=lambda own: own.get(LINEAR) is not None)
        candidates = [*_under_other_scorings(evaluations, stored, record), *stored]
        if len(candidates) > 1:  # of those with one scoring, the last counts
            candidates = list({identity_hash(_without(own["scoring"], HAS_PROBE)): own for own in candidates}.values())
        for own in candidates:
            probes = _probes_like(own["scoring"], evaluations)
            yield {**identity, **_without(own["scoring"], HAS_PROBE)}, {**own, "probes": probes}
    else:
        identity.update((key, value) for key, value in record["scoring"].items() if key in (FINGERPRINT, IMAGES))
        # An evaluation from before release 0.5 knows only its folder's name.
        found = [one for one in evaluations if one["on"] == (on if "baseline" in one else Path(on).name)]
        for results in {identity_hash(_without(one["settings"], HAS_PROBE)): one for one in found}.values():
            settings = {f"scored on {key}": value for key, value in _without(results["settings"], HAS_PROBE).items()}
            of_training = {key: run.results()[key] for key in ("alarm", "idle", "backward_crops")}
            keys = {"scored on": Path(on).name, "eval.headline": results["headline"]}
            probes = _probes_like(results["settings"], found)
            yield {**identity, **settings, **keys}, {**results, **of_training, "probes": probes}


def _under_other_scorings(evaluations: list[Results], stored: list[Results], record: Results) -> Iterator[Results]:
    """Yield, as results, what `ucl-dist eval` has measured under scorings that the run itself has not had."""
    for one in evaluations:
        if "baseline" not in one:  # before release 0.5, an evaluation did not record all of its settings
            continue
        settings = one["settings"]
        _, keys = split_keys(settings, set(), labelled=False)
        scoring = marked(
            {**keys, **{key: settings[key] for key in (FINGERPRINT, ENCODING, IMAGES) if key in settings}}, record
        )
        if all(differences(own["scoring"], scoring).keys() - {SCORER, HAS_PROBE, "eval.headline"} for own in stored):
            images = {**stored[0]["images"], **one["images"]}
            yield {**stored[0], LINEAR: None, **one, "images": images, "scoring": scoring}


def _probes_like(scoring: Identity, evaluations: list[Results]) -> dict[str, Any]:
    """Of each that `ucl-dist eval` has measured on the same images: the longest trained, and then the newest."""
    wanted = _without(scoring, *OF_KNN, SCORER, SUBSETS)
    recent = [one for one in evaluations if "baseline" in one]  # before release 0.5, probes were averaged otherwise
    same = [one for one in recent if all(one["settings"].get(key) == value for key, value in wanted.items())]
    return dict(sorted((pair for one in same for pair in one["probes"].items()), key=lambda pair: _epochs(pair[1])))


def _without(keys: Identity, *left_out: str) -> Identity:
    return {key: value for key, value in keys.items() if key not in left_out}
