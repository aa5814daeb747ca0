"""Which images of an unlabelled stream are new to a run, and which task each of them joins."""

from ucl_dist.config.data import Data
from ucl_dist.data.sources.catalog import UNLABELLED, Part, make_part
from ucl_dist.runtime.errors import UserError, listing


def new_tasks(tasks: dict[str, list[str]], data: Data) -> tuple[list[str], list[Part]]:
    """Return the names of all the stream's tasks, and a part for each one that the run has not trained on."""
    known = data._past.tasks if data._past else {}
    for name in tasks.keys() & known.keys():
        late = data._past.unknown(name, tasks[name])
        if late:
            raise UserError(
                f"The task {name} has images that the run did not train on, and a task is learned once: "
                f"{listing(late, 3)}.\nMove them to a task of their own."
            )
    new = {name: images for name, images in tasks.items() if name not in known}
    parts = [make_part("train", task, [(UNLABELLED, images)]) for task, images in enumerate(new.values(), len(known))]
    return [*known, *new], parts
