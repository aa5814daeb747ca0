"""Runs gathered into groups that differ in nothing but the seed, each benchmark's under one protocol."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, cast

from ucl_dist.evaluation.metrics import headline
from ucl_dist.evaluation.records import KNN, EncoderScores, Keys, Results, Scores, Summary, summaries
from ucl_dist.experiments.early_launches import launch_of
from ucl_dist.experiments.identity import (
    FINGERPRINT,
    IMAGES,
    NAMES,
    NOTES,
    OF_PROTOCOLS,
    PROTOCOL_CODE,
    READING,
    SCORER,
    TASKS,
    Identity,
    differences,
    identity_hash,
    split_keys,
)
from ucl_dist.experiments.record import Record
from ucl_dist.experiments.runs import Run
from ucl_dist.experiments.tuning_record import read_choices
from ucl_dist.reporting.groups import Group, Scored, by_benchmark
from ucl_dist.reporting.published import published_for
from ucl_dist.reporting.published_names import entitle
from ucl_dist.reporting.row_names import name_all
from ucl_dist.reporting.summary import protocol_words
from ucl_dist.runtime.errors import UserError, unknown

log = logging.getLogger(__name__)

Entry = tuple[Run, Record, Identity, Scored | None]  # a run under one scoring, with all that its scores depend on


def compare(
    runs: Sequence[Run], protocol: str | None = None, on: str | None = None, validation_only: bool = False
) -> list[Group]:
    """Group the runs. With `on`, the scores are those that `ucl-dist eval --on` left for each run's last encoder."""
    entries: list[Entry] = []
    for run in runs:
        try:
            entries += _entries(run, on)
        except UserError as error:
            log.warning("Left out %s: %s", run.path, error)

    if validation_only:
        entries = [entry for entry in entries if entry[2].get("data.validation") and _is_current(entry[0], entry[3])]
        if not entries:
            return []

    groups = _grouped(entries)
    if not groups:
        raise UserError(
            f"No run here has been scored with `ucl-dist eval --on {on}`." if on else "There are no runs here."
        )
    _check_known(protocol, groups)
    name_all(groups)
    groups.sort(key=lambda group: (group.benchmark, group.method))
    for same in by_benchmark(groups):
        _take_scores([group for group in same if group.results], protocol, with_published=not on)
    entitle(groups)
    return sorted(groups, key=lambda group: (group.benchmark, group.sort_key))


def _grouped(entries: list[Entry]) -> list[Group]:
    """Runs are compared in full only where they agree on every key that all of their method's runs have."""
    by_method = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: entry[3] is None):
        by_method[entry[2].method].append(entry)
    groups: list[Group] = []
    choices_in = cache(read_choices)
    for same in by_method.values():
        common = sorted(set(same[0][2]).intersection(*(entry[2] for entry in same)) - {"seed", *NOTES})
        alike: dict[tuple[Any, ...], list[Group]] = defaultdict(list)
        for run, record, identity, scored in same:
            seed = identity.pop("seed")
            near = alike[
                tuple(str(value) if isinstance(value, list | dict) else value for value in map(identity.get, common))
            ]
            group = next((group for group in near if not differences(group.identity, identity)), None)
            if group is None:
                group = Group(identity, record["starts"][0]["dataset"], launch_of(record), record["scoring"])
                near.append(group)
                groups.append(group)
            if seed in group.seeds:
                log.warning("Left out %s: another folder holds the same run.", run.path)
                continue
            group.seeds.append(seed)
            group.runs.append(run)
            if not identity.get("data.validation") and group.choice is None:
                group.choice = next(
                    (one for one in choices_in(run.path.parent) if one.is_for(record["identity"])), None
                )
            group.scored += [scored] if scored else []
    return groups


def _check_known(protocol: str | None, groups: list[Group]) -> None:
    from ucl_dist.experiments.registry import built_in_registry

    known = {*KNN, *(name for group in groups for one in group.scored for name in one.summaries)}
    if (
        protocol
        and protocol not in known
        and (protocol == "knn" or not built_in_registry().part("PROTOCOLS", protocol))
    ):
        raise unknown("protocol", protocol, known | built_in_registry().names("PROTOCOLS") - {"knn"})


def _take_scores(groups: list[Group], protocol: str | None, with_published: bool) -> None:
    """A column has one protocol, with the options that most runs have. A row that lacks those stays empty."""
    defined = {name for group in groups for name in group.scored[0].summaries}
    for name in {protocol or headline(group.identity["eval.headline"], defined) for group in groups}:
        rows = [row for row in groups if name == (protocol or headline(row.identity["eval.headline"], defined))]
        found = [own for row in rows for one in row.scored for own in one.summaries.get(name or "", [])]
        counts = Counter(str(own.get("setting")) for own in found)
        best = max(found, key=lambda own: (_epochs(own), counts[str(own.get("setting"))]), default=Summary())
        setting = best.get("setting")
        for row in rows:
            _take_row(row, name, setting, with_published)


def _take_row(row: Group, name: str | None, setting: Keys | None, with_published: bool) -> None:
    if name is None:
        row.protocol = "accuracy needs labels"
        return
    first = row.results[0]
    candidates = ([own for own in one.summaries.get(name, []) if own.get("setting") == setting] for one in row.scored)
    scores = [own[0] for own in candidates if own]
    words = {protocol_words(name, one, first["split"]) for one in scores}
    if len(scores) < len(row.scored) or len(words) > 1:
        row.protocol = _why_missing(name, first)
        return
    row.scores = scores
    row.protocol = f"{name} {words.pop()}"
    row.published = published_for(row.identity, first, name, setting) if with_published and not row.idle else None


def _is_current(run: Run, scored: Scored | None) -> bool:
    """Return whether these scores are of the scoring that was last asked for."""
    return scored is None or not differences(_base(scored.results["scoring"]), _base(run.results()["scoring"]))


def _epochs(summary: Summary) -> int:
    """Of a probe that was trained several times, a table shows the longest."""
    return summary.get("setting", {}).get("epochs", 0)


def _why_missing(protocol: str, results: Results) -> str:
    if results["knn"]["all_classes"] is None:
        return f"{protocol} is undefined" + (", since each task has a network of its own" * bool(results["headline"]))
    if protocol in KNN:
        return f"{protocol} is undefined"
    return f"{protocol} needs the same `ucl-dist eval --protocol {protocol}` of every run"


def _entries(run: Run, on: str | None) -> list[Entry]:
    """Return the run under each of its scorings. The fingerprint of the whole dataset stands for the tasks."""
    record = run.record()
    identity = record["identity"].without(TASKS, NAMES)
    if not run.finished:
        return [] if on else [(run, record, _over_orders({**identity, **_base(record["scoring"])}), None)]
    stored = run.all_results()
    evaluations = run.last_evaluations(on)[::-1]
    if on:
        identity.update((key, value) for key, value in stored[0]["scoring"].items() if key in (FINGERPRINT, IMAGES))
        keyed = [(_keys_on(on, one), _as_results(one, stored[0], one["settings"])) for one in evaluations]
    else:
        later = [_as_results(one, stored[0], _scoring_of(one, identity, stored)) for one in evaluations]
        keyed = [(_base(results["scoring"]), results) for results in (*stored, *later)]
    return [(run, record, _over_orders({**identity, **keys}), scored) for keys, scored in _merged(keyed)]


def _merged(keyed: list[tuple[Keys, Results]]) -> Iterator[tuple[Keys, Scored]]:
    """Join the protocols of results that have the same keys. Of two summaries, the earlier in the list comes first."""
    by_keys: dict[str, list[tuple[Keys, Results]]] = defaultdict(list)
    for keys, results in keyed:
        by_keys[identity_hash(keys) if len(keyed) > 1 else ""].append((keys, results))
    for same in by_keys.values():
        found = defaultdict(list)
        for name, summary in (pair for _, results in same for pair in summaries(results).items()):
            found[name].append(summary)
        keys, results = same[0]
        yield keys, Scored(results, dict(found))


def _as_results(scores: Scores, own: Results, scoring: Keys) -> Results:
    return cast(Results, {**own, **scores, "images": {**own["images"], **scores["images"]}, "scoring": scoring})


def _scoring_of(scores: EncoderScores, identity: Identity, stored: list[Results]) -> Keys:
    """Return the scoring of what `ucl-dist eval` measured, with the keys by which it read the data otherwise."""
    settings = scores["settings"]
    read, keys = split_keys({key: value for key, value in settings.items() if " " not in key}, set(), labelled=False)
    keys |= {key: value for key, value in settings.items() if " " in key}
    keys |= {key: value for key, value in read.items() if key not in keys and identity.get(key, value) != value}
    ignored = {SCORER, "eval.headline"}
    return next(
        (one["scoring"] for one in stored if differences(_base(one["scoring"]), _base(keys)).keys() <= ignored), keys
    )


def _keys_on(on: str, scores: EncoderScores) -> Keys:
    in_the_images = (*READING, "data.folders", "data.keep_panoramas")  # whose hash shows any effect of these keys
    settings = {key: value for key, value in _base(scores["settings"]).items() if not key.startswith(in_the_images)}
    keys = {f"scored on {key}": value for key, value in settings.items()}
    return {**keys, "scored on": Path(on).resolve().name, "eval.headline": scores["headline"]}


def _base(scoring: Keys) -> Keys:
    """Leave out the further protocols, which set no benchmark apart. An edit to kNN does."""
    edited = scoring.get(PROTOCOL_CODE, {}).get("knn")
    return {**Identity(scoring).without(*OF_PROTOCOLS), **({"eval.knn": edited} if edited else {})}


def _over_orders(keys: Keys) -> Identity:
    """Where each seed has its own class order, leave out all that follows from the seed."""
    if IMAGES not in keys:
        return Identity(keys)
    return Identity({**Identity(keys).without(IMAGES, "data.split_seed"), FINGERPRINT: keys[IMAGES]})
