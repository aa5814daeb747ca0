"""A dataset's sizes before its images have been read: from its listing or, for a public one, from what is published."""

import io
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from ucl_dist.config.data import Data
from ucl_dist.data.shards.manifest import RAW_PIXELS, Entry, Manifest, reading_of
from ucl_dist.data.shards.status import ShardStatus
from ucl_dist.data.sources.catalog import Catalog, class_incremental, class_list, from_tasks, make_part
from ucl_dist.data.sources.decode import decode
from ucl_dist.data.sources.download import MissingDataError
from ucl_dist.data.sources.items import contents
from ucl_dist.data.sources.layouts.cifar import NAMES, SUPERCLASSES
from ucl_dist.data.sources.layouts.imagenet import listed_wnids

SAMPLED = 32  # images that stand for a dataset
JPEG_BYTES = 0.334  # for each pixel of ImageNet's photographs, at quality 90


@dataclass(frozen=True)
class Outline:
    manifest: Manifest  # without stamps or checksums, unless the dataset has been read
    shard_bytes: int
    published: bool = False  # the dataset is not here, so these are its published sizes


@dataclass(frozen=True)
class Public:
    """Where classes or images differ in size, these are averages."""

    classes: int
    tasks: int
    train: int  # images of a class
    test: int
    pixels: int  # of an image, at the default `data.max_side`


PUBLIC = {
    "cifar10": Public(10, 10, 5000, 1000, 32 * 32),
    "cifar100": Public(100, 100, 500, 100, 32 * 32),
    "imagenet100": Public(100, 10, 1267, 50, 165_000),
    "imagenet1k": Public(1000, 10, 1281, 50, 165_000),
    "tinyimagenet": Public(100, 20, 500, 50, 64 * 64),
    "domainnet": Public(345, 6, 1188, 512, 150_000),
    "core50": Public(50, 50, 2398, 899, 128 * 128),
    "mnist": Public(10, 10, 6000, 1000, 32 * 32),
    "fashion_mnist": Public(10, 10, 6000, 1000, 32 * 32),
    "svhn": Public(10, 10, 7326, 2603, 32 * 32),
}
CORE50_RECORDINGS = 8  # for training


def of_data(data: Data) -> Outline:
    """Estimate a dataset's sizes, without a download."""
    try:
        status = ShardStatus(data.model_copy(update={"download": False}))
    except MissingDataError:
        if data.dataset not in PUBLIC:
            raise
        return replace(of_public(data), published=True)
    return of_status(status, status.current())


def of_status(status: ShardStatus, current: Manifest | None) -> Outline:
    if current and status.loader == "ffcv":
        return Outline(current, sum(entry.shard.size for entry in current.entries if entry.shard))
    if current:
        return Outline(current, 0)
    if status.catalog is None:
        raise status.damage()
    return of_catalog(status.catalog, status.data)


def of_catalog(catalog: Catalog, data: Data) -> Outline:
    """The counts are exact. A few images give the size of all."""
    items = [part.items for part in catalog.parts if len(part.items)]
    rng = np.random.default_rng(0)
    sizes = []
    for part in rng.choice(len(items), SAMPLED, p=np.array([*map(len, items)]) / sum(map(len, items))):
        item = items[part][rng.integers(len(items[part]))]
        with suppress(Exception):  # building the shards names what is unreadable
            image = item if isinstance(item, np.ndarray) else decode(contents(item), reading_of(data))
            sizes.append((image.size // 3, _stored_bytes(image, data.jpeg_quality)))
    pixels, stored = np.array(sizes or [(1, 3)]).T
    return _outline(catalog, data, int(pixels.mean()), int(pixels.max()), stored.mean())


def of_public(data: Data) -> Outline:
    public = PUBLIC[data.dataset]
    classes = 10 if data.label_by == "category" else public.classes
    listed = listed_wnids(data) if "imagenet" in data.dataset else class_list(data)
    names = listed or NAMES.get(data.dataset) or [str(label) for label in range(classes)]
    train = {name: [""] * (public.train * public.classes // classes) for name in names}
    test = {name: [""] * (public.test * public.classes // classes) for name in names}
    if data.task_by == "superclass":
        catalog = from_tasks(train, test, SUPERCLASSES)
    elif data.task_by != "class" or data.dataset == "domainnet":  # every task has every class
        tasks = CORE50_RECORDINGS if data.task_by == "recording" else data.tasks or public.tasks
        parts = [make_part("train", t, [*enumerate(x[t::tasks] for x in train.values())]) for t in range(tasks)]
        catalog = Catalog(names, [*parts, make_part("test", 0, [*enumerate(test.values())])], tasks_own_classes=False)
    else:
        catalog = class_incremental(train, test, data, tasks=public.tasks)
    pixels = min(public.pixels, data.max_side**2)
    largest = data.max_side**2 if public.pixels > RAW_PIXELS else pixels
    return _outline(catalog, data, pixels, largest, pixels * (JPEG_BYTES if pixels > RAW_PIXELS else 3))


def _outline(catalog: Catalog, data: Data, pixels: int, largest: int, stored: float) -> Outline:
    entries = [
        Entry(part.split, part.task, "", "", part.runs, len(part.items) * pixels, largest) for part in catalog.parts
    ]
    past = data._past.entries if data._past else []
    size = round(stored * sum(len(part.items) for part in catalog.parts))
    return Outline(Manifest.of(catalog, data, [*past, *entries]), size)


def _stored_bytes(image: np.ndarray, quality: int) -> int:
    if image.size <= 3 * RAW_PIXELS:
        return image.size
    encoded = io.BytesIO()
    Image.fromarray(image).save(encoded, "JPEG", quality=quality)
    return encoded.tell()
