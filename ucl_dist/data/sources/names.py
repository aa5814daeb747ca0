"""What the name of a folder, a file, a column or a label suggests.

A suggestion is followed only where nothing speaks against it. Otherwise it is a reason to stop and ask.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from functools import lru_cache

from ucl_dist.data.sources.dates import YEAR, is_date

SPLITS = {
    **dict.fromkeys(("train", "training", "trainval", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "tst"), "test"),
}
REST = "rest"  # stands for the images that have no split
# Splits that may be for training or for scoring, so that the user has to say.
OTHER_SPLITS = re.compile(r"(hold|held)[-_ ]?out|query|gallery|un(labell?ed|supervised|sorted)|extra", re.I)
# Words that only say that there are images.
GENERIC = re.compile(r"(data|dataset|set|split|images?|imgs?|photos?|pictures?|files|shards?|part|chunk|batch|\d+)*")
STORAGE = re.compile(
    r"(part|batch|shard|chunk|fold|folder|dir|disk|vol|upload|export|images?|imgs?|data|set)[-_ ]?\d+|\d{3}[A-Z_]{5}"
    r"|new folder.*",
    re.I,
)
TASK = re.compile(
    r"(task|day|week|month|year|session|phase|stage|period|step|exp|experience|cam|camera)[-_ ]?\d+", re.I
)
NO_PHOTOS = r"masks?|seg|segmentations?|segmentationclass|annotations?|labels|depths?|thumbs?|thumbnails?|gt"
MISSING = frozenset(
    {"", "-1", "-1.0", "-", "?", "na", "n/a", "#n/a", "#na", "<na>", "nan", "null", "none", "nil", "\\n"}
    | {"#value!", "#ref!", "#name?", "unlabeled", "unlabelled", "__hive_default_partition__"}
)
# Names for images that nobody has labelled yet.
_UNSORTED = re.compile(
    r"(un|not|no|to|tobe|needs?)(known|sort|label|class|classif|categor|assign|identif|tagg?|annotat|review|check)"
    r"(l?ed|ied|y|e|i[sz]ed?|s|l?ing)?(data|images|imgs|photos|pictures)?|todo|tbd|inbox|pending|unsure|undefined"
)

_SPLIT_WORD = re.compile(rf"(?<![a-z])(?i:{'|'.join(SPLITS)})(?![a-z])")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+")
_GLUED = re.compile(r"\b(train|training|val|validation|test|testing)(set|data|images|imgs|list)\b")
_WRITERS_MARKS = re.compile(
    r"[-_.]?\d+-of-\d+.*|[-_.]?\b[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}.*|\.(snappy|zstd|gz)$", re.I
)
_NUMBERED = re.compile(r"(.*?)[-_. ]?(\d+)")


def words(name: str) -> list[str]:
    return _GLUED.sub(r"\1 \2", " ".join(_WORD.findall(name)).lower()).split()


@lru_cache(maxsize=2**16)
def split_in(name: str) -> tuple[str, str]:
    """Return the one split that a name mentions, or nothing, and its other words: `val2017` gives val and 2017."""
    own = words(name)
    splits = {SPLITS[word] for word in own if word in SPLITS}
    return splits.pop() if len(splits) == 1 else "", "".join(word for word in own if word not in SPLITS)


def apart_from_split(name: str) -> tuple[str, str]:
    """Return the word for a split in a name, and the rest as it is written: `train_Red-fox` gives train and Red-fox."""
    found = _SPLIT_WORD.search(name)
    return (found[0], (name[: found.start()] + name[found.end() :]).strip("-_. ")) if found else ("", name)


def is_unsorted(name: str) -> bool:
    """Tell whether a name such as `to_sort` or `unknown` says that its images have no label."""
    return _UNSORTED.fullmatch(re.sub(r"[\W_]", "", name.lower())) is not None


def tells_of_splits(name: str) -> bool:
    return any(word in SPLITS or word in ("split", "splits") for word in words(name))


def is_split(name: str) -> bool:
    """Tell whether a name says nothing but which split it is."""
    split, rest = split_in(name)
    return bool(split) and is_generic(rest)


def splits_among(names: Collection[str]) -> list[str]:
    """`seg_train` is a split beside `seg_test`, and `bullet_train` is none beside `test_tube`."""
    mentioning = [name for name in names if split_in(name)[0]]
    splits = defaultdict(set)
    for name in mentioning:
        splits[split_in(name)[1]].add(split_in(name)[0])
    return [name for name in mentioning if is_split(name) or len(splits[split_in(name)[1]]) > 1]


def is_generic(name: str) -> bool:
    return GENERIC.fullmatch(re.sub(r"[\W_]|(?<=\d)\d+", "", name.lower())[:24]) is not None


def series_of(stems: Iterable[str]) -> dict[str, str]:
    """Return the name of each of a folder's packs without its shard number: `2026-04-000012` is of `2026-04`."""
    bare = {stem: _WRITERS_MARKS.sub("", stem) for stem in stems}
    numbered = {stem: found for stem, name in bare.items() if (found := _NUMBERED.fullmatch(name))}

    def is_shard_number(series: str, number: str) -> bool:
        is_id = len(number) > 6 and len(series) == 1 and int(number) > 10**6  # as in ImageNet's n01440764.tar
        if is_id or re.fullmatch(YEAR, number) or is_date(number):
            return False
        return len(number) > 2 or not series or is_split(series) or (is_generic(series) and not series[0].isdigit())

    # Shard 2026 is no year if its series has other numbers too.
    sharded = {found[1] for found in numbered.values() if is_shard_number(found[1], found[2])}
    return bare | {stem: found[1] for stem, found in numbered.items() if found[1] in sharded}


def absent_shards(names: Iterable[str]) -> list[str]:
    """Return the numbers that a folder's series such as `train-00000-of-00003` lack, whether they start at 0 or 1."""
    present = defaultdict(set)
    for name in names:
        if found := re.match(r"(.*?)(\d+)-of-(\d{1,6})(?!\d)", name):
            present[found[1], int(found[3])].add(int(found[2]))
    absent = []
    for (series, count), numbers in present.items():
        first = int(count in numbers)
        absent += [f"{series}{number}" for number in range(first, first + count) if number not in numbers]
    return absent


def spelling(name: str) -> str:
    """Return the same text for names that differ only in case, in spacing or in how a number is written."""
    name = unicodedata.normalize("NFKC", name).casefold()
    with suppress(InvalidOperation):
        if re.fullmatch(r"[+-]?[\d.]{1,20}", name):
            return str(Decimal(name).normalize())
    unspaced = re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", re.sub("[\u200b\ufeff]", "", name).strip())
    return re.sub(r"(?<![\d.])0+(?=\d)", "", unspaced)
