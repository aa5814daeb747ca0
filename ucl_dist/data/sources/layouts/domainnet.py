"""DomainNet's official folders and list files. Each domain is a task, and a group of test images."""

from collections import defaultdict
from pathlib import Path

from ucl_dist.config.data import Data
from ucl_dist.data.sources.catalog import Catalog, Layout, Part, class_list, make_part
from ucl_dist.data.sources.download import MissingDataError
from ucl_dist.data.sources.folders import locate
from ucl_dist.runtime.errors import UserError, listing
from ucl_dist.runtime.storage import read_text

DOMAINS = ["real", "quickdraw", "painting", "sketch", "infograph", "clipart"]  # in CaSSLe's order
CLASSES = 345


def read_domainnet(data: Data) -> Catalog:
    if data.tasks or data.class_order != "default":
        raise UserError("DomainNet's tasks are its six domains: drop data.tasks and data.class_order.")
    root = locate(data.source, lambda folder: (folder / f"{DOMAINS[0]}_train.txt").is_file(), hint="domainnet.*")
    if root is None:
        raise MissingDataError(data, "the six domains' folders, beside real_train.txt, real_test.txt and the like")
    listed = {(split, domain): _listed(root, domain, split) for split in ("train", "test") for domain in DOMAINS}
    present = sorted({name for domain in DOMAINS for name in listed["train", domain]})
    if data.classes is None and len(present) != CLASSES:
        raise UserError(f"{root} lists {len(present)} classes, not {CLASSES}. To use a subset, set data.classes=FILE.")
    classes = sorted(class_list(data) or present)
    if set(classes) - set(present):
        raise UserError(f"{root} lists no training image of the class {listing(sorted(set(classes) - set(present)))}.")

    def part(split: str, domain: str) -> Part:
        files = listed[split, domain]
        # A domain may lack a class: the paintings have no T-shirt to train on.
        groups = [(label, files[name]) for label, name in enumerate(classes) if name in files]
        if not groups:
            raise UserError(f"{root / f'{domain}_{split}.txt'} lists no image of the classes in use.")
        return make_part(split, DOMAINS.index(domain), groups)

    parts = [part(split, domain) for split, domain in listed]
    return Catalog(classes, parts, tasks_own_classes=False, task_names=DOMAINS, groups=DOMAINS)


def _listed(root: Path, domain: str, split: str) -> dict[str, list[str]]:
    """Return the files of each class. A line is `DOMAIN/CLASS/FILE LABEL`, and the labels follow the classes' names."""
    path = root / f"{domain}_{split}.txt"
    if not (root / domain).is_dir():
        raise UserError(f"{root} has no folder {domain}. Unpack {domain}.zip there.")
    files = defaultdict(list)
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        name, _, label = " ".join(line.split()).rpartition(" ")
        if name.count("/") == 2 and name.startswith(f"{domain}/") and label.isdecimal():
            files[name.split("/")[1]].append(f"{root}/{name}")
        elif line.strip():
            raise UserError(f"Line {number} of {path} is not of the form {domain}/CLASS/FILE LABEL.")
    return {name: sorted(own) for name, own in files.items()}


DATASETS = {"domainnet": Layout(read_domainnet, reads=("data.root",), official=True)}
