"""Which encoder a task leaves: the last one, the last one with a new map, or the trained one."""

from collections.abc import Sequence
from typing import TypedDict

LAST = "last"
MAP = "map"
TRAINED = "trained"
LABELLED = "labelled"  # the name of the run's own labelled set. The others are guards
TOLERANCE = 1.0  # points that a set may lie below its best. A smaller change is the noise of a few images
MARGIN = 1.0  # points that training must add to the map, which keeps an index exact and can be trusted on other data
WORDS = {MAP: "the map alone", TRAINED: "the trained encoder"}

Scores = dict[str, dict[str, float]]  # percent, for each labelled set and each candidate


class Index(TypedDict):
    """How an index of the last encoder's embeddings fares, as top-1 accuracy in percent. Without labels, None."""

    exact: bool
    old: float | None  # old queries on the old index
    unmapped: float | None  # new queries, as they are
    queries_mapped: float | None  # new queries, mapped into the old space
    index_converted: float | None  # new queries, on the old index mapped into the new space


class Verdict(TypedDict):
    """How a task ended. It is stored as JSON."""

    accepted: bool
    reason: str
    chosen: str
    scores: Scores
    shortfall: dict[str, float]  # points that the chosen encoder lies below the best so far, on each set
    index: Index | None


def rejected(reason: str, earlier: Sequence[Verdict], scores: Scores | None = None) -> Verdict:
    shortfall = earlier[-1]["shortfall"] if earlier else {}
    return Verdict(accepted=False, reason=reason, chosen=LAST, scores=scores or {}, shortfall=shortfall, index=None)


def decide(scores: Scores, earlier: Sequence[Verdict]) -> Verdict:
    """Choose among the candidates that fall on no set. Falls count from a set's best, so small ones cannot add up."""
    behind = earlier[-1]["shortfall"] if earlier else {}

    def shortfall(candidate: str) -> dict[str, float]:
        return {name: max(0, behind.get(name, 0) + own[LAST] - own[candidate]) for name, own in scores.items()}

    def objection(candidate: str) -> str | None:
        for name, points in shortfall(candidate).items():
            if points > TOLERANCE + 1e-9:
                where = "the labelled set" if name == LABELLED else name
                return f"{WORDS[candidate]} is {points:.1f} points below the best so far on {where}"
        return None

    own = scores.get(LABELLED, {})
    objections = {
        candidate: objection(candidate) for candidate in (MAP, TRAINED) if candidate in own or candidate == MAP
    }
    safe = [candidate for candidate, reason in objections.items() if reason is None]
    if not safe:
        return rejected(_sentence(", and ".join(map(str, objections.values()))), earlier, scores)
    chosen = MAP if MAP in safe and (TRAINED not in safe or own[TRAINED] < own[MAP] + MARGIN) else TRAINED
    if own:
        change = f"{own[chosen]:.1f}, where the last encoder has {own[LAST]:.1f}"
        reason = f"on the labelled set's training side, {WORDS[chosen]} scores {change}"
    else:
        reason = "no labels can judge training, so only the map was fitted"
    others = [why or f"{WORDS[other]} scores {own[other]:.1f}" for other, why in objections.items() if other != chosen]
    reason = " ".join(map(_sentence, [reason, *others]))
    return Verdict(accepted=True, reason=reason, chosen=chosen, scores=scores, shortfall=shortfall(chosen), index=None)


def describe(verdict: Verdict) -> list[str]:
    """Return the lines that tell a user of it."""
    lines = [f"{'Accepted' if verdict['accepted'] else 'Rejected'}. {verdict['reason']}"]
    index = verdict["index"]
    if index and index["old"] is not None:
        lines.append(
            f"Top-1 on an index of the last encoder was {index['old']:.1f}. New queries get {index['unmapped']:.1f} as "
            f"they are, {index['queries_mapped']:.1f} with `embed --as`, and {index['index_converted']:.1f} after "
            "`convert`."
        )
    elif index:
        lines.append("The space has changed. `convert` brings an index of the last encoder into it exactly.")
    return lines


def _sentence(words: str) -> str:
    return f"{words[0].upper()}{words[1:]}."
