"""Whether an encoder got better: paired differences between evaluations, and the alarms that follow from them."""

import base64

import numpy as np

from ucl_dist.evaluation.records import Change, Measured

Z = 1.96  # for 95%
CLEARLY = 1.0  # points. On a large test set, a smaller fall can be certain and yet not matter
ONE_LINE = 1.2  # an effective rank. BatchNorm statistics that still lag in a run's first steps give 1.5 or so
LOST = 3  # classes that are named
COLLAPSED = "collapsed"
BELOW_START = "below its start"


def packed(right: np.ndarray) -> str:
    """Encode one bit for each scored image as text."""
    return base64.b64encode(np.packbits(right).tobytes()).decode()


def unpacked(text: str, count: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8), count=count).astype(float)


def paired(gains: np.ndarray, columns: np.ndarray) -> Change:
    """Return the change in accuracy, as a mean over columns, with a normal interval. An image's gain is 1, 0 or -1."""
    sizes = np.bincount(columns)
    weights = 100 / (sizes[columns] * np.count_nonzero(sizes))
    change = float(weights @ gains)
    if len(gains) < 2:
        return {"change": change, "low": None, "high": None}
    variance = np.square(weights * (gains - change / 100)).sum() * len(gains) / (len(gains) - 1)
    margin = Z * float(np.sqrt(variance))
    return {"change": change, "low": change - margin, "high": change + margin}


def lost_most(gains: np.ndarray, labels: np.ndarray, classes: list[str]) -> dict[str, float]:
    """Return the classes that lost most, each with its change in points."""
    changes = 100 * np.bincount(labels, gains) / np.bincount(labels).clip(min=1)
    worst = np.argsort(changes, kind="stable")[:LOST]
    return {classes[label]: float(changes[label]) for label in worst if changes[label] < 0}


def has_collapsed(evaluation: Measured, start: Measured) -> bool:
    """The features lie on nearly one line, and have lost nine tenths of the rank that they had beyond it."""
    rank = evaluation["effective_rank"]
    before = evaluation.get("starting_rank", start["effective_rank"])
    return rank is not None and rank < ONE_LINE and rank - 1 < (before - 1) / 10


def is_clearly_a_fall(difference: Change | None) -> bool:
    if difference is None or difference["high"] is None:
        return False
    return difference["high"] < 0 and difference["change"] <= -CLEARLY
