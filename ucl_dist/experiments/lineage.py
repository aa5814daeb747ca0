"""Which keys a branch's earlier tasks were trained with."""

from ucl_dist.config.schema import DEFAULTS
from ucl_dist.evaluation.records import Keys
from ucl_dist.experiments.identity import CODE, LINEAGE, UNCORRECTED, Identity, Stretch, differences

# No branch may change these, since its earlier tasks' images, order, pixels or network would then be others.
FIXED = (
    *("seed", "data.", "stream.mode", "stream.order", "stream.per_task", "stream.shuffle", "stream.blur"),
    *("stream.short", "model.backbone", "model.args", "model.pretrained", "model.weights"),
    *("model.stem", "model.width", "model.blocks", "model.norm", "model.activation"),
)
PIXELS = ("mean", "std", "interpolation")  # of `views`. Earlier encoders are scored with them too
MAY_GROW = ("data.tasks", "data.labelled", "data.folders")


def fixed_changes(parent: Identity, branch: Identity) -> dict[str, tuple[object, object]]:
    changes = differences(parent, branch, shared_keys_only=True)
    return {
        key: pair
        for key, pair in changes.items()
        if key.startswith((*FIXED, *(f"views.{name}" for name in PIXELS))) and key not in MAY_GROW
    }


def keys_at(identity: Identity, task: int) -> Identity:
    """Return the identity that a run had while it trained one task, without its lineage."""
    stretch = next((one for one in identity.lineage if task < one["tasks"]), None)
    then = {**identity.without(LINEAGE), **(stretch["keys"] if stretch else {})}
    return Identity({key: value for key, value in then.items() if value is not None or key in DEFAULTS})


def with_lineage(branch: Identity, parent: Identity, tasks: int) -> Identity:
    """Add to a branch's identity how its first `tasks` were trained, where that is not as it would train them.

    One history has one identity, by whichever branches it came about. With nothing changed, it is the unbroken run's.
    """
    ends = [*(one["tasks"] for one in parent.lineage if one["tasks"] < tasks), tasks]
    stretches: list[Stretch] = []
    for end in ends:
        keys = _departures(keys_at(parent, end - 1), branch)
        if stretches and stretches[-1]["keys"] == keys:
            stretches.pop()
        stretches.append({"tasks": end, "keys": keys})
    while stretches and not stretches[-1]["keys"]:
        stretches.pop()
    return Identity({**branch, LINEAGE: stretches}) if stretches else branch


def _departures(then: Identity, now: Identity) -> Keys:
    changes = differences(then.without(UNCORRECTED), now)
    return {key: old for key, (old, _) in changes.items() if not key.startswith(("data ", "data."))}


def in_words(identity: Identity) -> str:
    """Say how the earlier tasks were trained, as in `task 0 without cassle`."""
    phrases = []
    first = 0
    for stretch in identity.lineage:
        last = stretch["tasks"] - 1
        if stretch["keys"]:
            tasks = f"task {last}" if first == last else f"tasks {first} to {last}"
            phrases.append(f"{tasks} {_keys_in_words(stretch['keys'], identity)}")
        first = last + 1
    return "; ".join(phrases)


def _keys_in_words(then: Keys, now: Identity) -> str:
    """A method that only one of the two has stands for its options."""
    parts = {key.rpartition(" ")[2]: (code, now.get(key)) for key, code in then.items() if key.startswith(CODE)}
    absent = [name for name, (code, _) in parts.items() if code is None]
    present = [f"{name} {code}" if later else name for name, (code, later) in parts.items() if code]
    is_other = {name for name, codes in parts.items() if None in codes}
    covered = (*(f"strategies.{name}" for name in is_other), *(["objective."] if "objective.name" in then else []))
    covered += ("memory.",) if "none" in (then.get("memory.policy"), now["memory.policy"]) else ()
    present += [f"{key}={value}" for key, value in then.items() if " " not in key and not key.startswith(covered)]
    return " and ".join(
        f"{word} {', '.join(names)}" for word, names in (("with", present), ("without", absent)) if names
    )
