"""The `data` section of the schema. As there, never change a default."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from ucl_dist.config.section import Count, Location, Section, Seed


def data_home() -> Path | None:
    """Return the folder that holds a user's datasets and their shards, if they have named one."""
    home = os.environ.get("UCL_DIST_DATA")
    return Path(home).expanduser().absolute() if home else None


Level = Literal["split", "label", "task", "group", "any", "split+label", "split+task"]


class Arrangement(Section):
    """What a user's own folders, lists and packs mean, where they could be read in two ways."""

    levels: tuple[Level, ...] | None = None
    """What each level of folders is, from the top, as in `[split,label]`. A pack's name is a level too.
    `split+label` is for names such as `train_cat`, and `split+task` for `train_2026-01`."""
    path: str | None = None
    """The column that names or holds the images, or the ending of a tar's image members."""
    label: str | None = None
    """The column of the labels, or `none`."""
    split: str | None = None
    """The column of the splits, or `none`."""
    task: str | None = None
    """The column of the tasks, several joined as in `year+month`, or `none`."""
    group: str | None = None
    """The column of the groups that are scored apart, or `none`."""
    train: tuple[str, ...] = ()
    """The splits to train on. `rest` is the images without one. Default: `train` in any usual spelling."""
    test: tuple[str, ...] = ()
    """The splits to score on. Default: `test` if it has labels, or else `val`."""
    tasks: tuple[str, ...] = ()
    """All the tasks, in stream order. Default: in order of time if they are dates, or else of name."""
    dates: Literal["day_first", "month_first"] | None = None
    """How to read a task such as `3/4/2026`."""
    missing: Literal["stop", "skip", "keep"] = "stop"
    """For images without a label or a split, or with a mark such as `NA` or `-1`, which `keep` takes for a class.
    `skip` also accepts a series of shards with gaps."""
    spellings: Literal["stop", "merge", "keep"] = "stop"
    """For names that differ only in spelling, as `cat` and `Cat` or `7` and `007` do. `keep` keeps them apart,
    and takes `cat|dog` for a class of its own."""
    order: Literal["name", "listed"] = "name"
    """The order of a task's images. `stream.shuffle=false` makes it `listed`, which is that of a list or a pack."""
    images: str | None = None
    """The folder at which a list's paths start, from the list's own."""
    ignore: tuple[str, ...] = ()
    """Files and folders to leave out: names anywhere, or paths from the top if they have a slash. `*` is any text."""


class Data(Section):
    dataset: str = "folder"
    """How to read `data.root`: a layout of the [datasets page](datasets.md), or a plug-in's."""
    root: Location | None = None
    """The dataset as downloaded. Default: `<dataset>` under `$UCL_DIST_DATA`, else under `./data`."""
    shards: Location | None = None
    """The folder for its shards. Default: one under `$UCL_DIST_DATA/shards`, else under `./shards`."""
    download: bool = False
    """Download a public dataset into `data.root` if it is not there."""
    loader: Literal["auto", "ffcv", "direct"] = "auto"
    """`ffcv` reads shards and `direct` the dataset's own files. `auto` is `ffcv` where it is installed."""
    workers: Count | None = None
    """Threads that decode images. Default: one for each core."""
    size: Annotated[int, Field(ge=8, le=1024)] = 32
    """The side of the square that the encoder sees, in pixels."""
    tasks: Count | None = None
    """How many tasks the classes are cut into. Default: the dataset's own, or one for each class."""
    task_by: Literal["class", "superclass", "recording", "random"] = "class"
    """What makes a task: consecutive classes, CIFAR-100's superclasses, CORe50's recordings, or a `random` share of
    all images, as CaSSLe draws it."""
    label_by: Literal["object", "category"] = "object"
    """CORe50's classes: its 50 objects or its 10 categories."""
    classes: Location | None = None
    """A text file with the classes to use, in stream order: one name a line, or ImageNet wnids."""
    class_order: Literal["default", "seed", "per_seed", "cassle"] = "default"
    """`default` is the list's order, the benchmark's, or by name. `seed` shuffles it by `split_seed`, and `cassle`
    shuffles the labels as CaSSLe does. `per_seed` takes each run's `seed` as its `split_seed` and shuffles by that,
    so that `--seeds` varies the order too, and tables average over the orders."""
    labelled: Location | None = None
    """Labelled images to score on: class folders, a list or packs. With it, `data.root` holds unlabelled tasks."""
    guard: tuple[Location, ...] = ()
    """Further labelled sets, such as the encoder's original domain, on which an update must not fall."""
    folders: Literal["auto", "classes", "tasks"] = "auto"
    """What `data.root`'s folders are, without `data.labelled`. `auto` is classes, unless all are named by date."""
    read: Arrangement = Arrangement()
    """How to read `data.root`."""
    read_labelled: Arrangement = Arrangement()
    """The same keys, for `data.labelled`."""
    read_guard: Arrangement = Arrangement()
    """The same keys, for every set in `data.guard`."""
    per_class: Count | None = None
    """Use at most this many training images of a class."""
    validation: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Score on this share of the training images, held out, in place of the test split. For tuning."""
    hold_out: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share of each class that becomes the test split, where the dataset has none."""
    split_seed: Seed = 0
    """Picks the images for `per_class`, `validation` and `hold_out`, so that all seeds share them."""
    max_side: Annotated[int, Field(ge=8, le=4096)] = 512
    """Longer images are shrunk to this side, keeping their aspect ratio, before any crop. It rises with a
    `size` above 224."""
    keep_panoramas: bool = False
    """A picture wider or taller than 2:1 keeps a shorter side of half `max_side`, up to a longer side of eight times
    `max_side`. It is on for your own images in any new run, and off for public datasets."""
    range: tuple[float, float] | None = None
    """The values of black and white in images of more than 8 bits. Default: 0, and the dataset's depth."""
    least_white: Annotated[int, Field(ge=0, le=65535)] = 0
    """The dataset's depth is taken to reach at least this value. Default: the white of the starting encoder."""
    bands: tuple[Annotated[int, Field(ge=0)], ...] | None = None
    """The bands to take, from 0: one for gray, or red, green and blue. One more is alpha. Default: as a file says."""
    jpeg_quality: Annotated[int, Field(ge=1, le=100)] = 90
    """Shards hold images of more than 128 x 128 pixels as JPEG of this quality, and others raw."""
    skip_unreadable: bool = False
    """Leave out labelled images that cannot be decoded, and list them in the manifest. An unlabelled stream always
    leaves them out."""

    # These are no keys. The registry sets the layout, a migration whether identical files all count, and a run
    # which tasks it has behind it and which classes it knows.
    _accounts_in_full: bool = PrivateAttr(False)  # as `preview` asks
    _past: Any = PrivateAttr(None)
    _layout: Any = PrivateAttr(None)
    _keeps_copies: bool = PrivateAttr(False)
    _sifts: bool = PrivateAttr(True)
    _known_classes: tuple[str, ...] = PrivateAttr(())

    @property
    def special_features(self) -> list[str]:
        """Return what these keys ask of a layout, which only some offer."""
        features = [f"task_by={self.task_by}", f"label_by={self.label_by}", f"folders={self.folders}"]
        features.append("labelled" if self.labelled else "")
        features.append("read" if self.read != Arrangement() else "")
        return [
            feature for feature in features if feature not in ("task_by=class", "label_by=object", "folders=auto", "")
        ]

    @property
    def arrangement(self) -> dict[str, Any]:
        """Return those keys of `read` and `read_labelled` that are set. They only decide which images there are."""
        return self.model_dump(mode="json", include={"read", "read_labelled"}, exclude_defaults=True)

    @property
    def shuffles_classes(self) -> bool:
        """Return whether `split_seed` decides the order of the classes."""
        return self.class_order in ("seed", "per_seed")

    @property
    def source(self) -> Path:
        return self.root or (data_home() or Path.cwd() / "data") / self.dataset

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.task_by == "random" and self.class_order != "default":
            raise ValueError("with data.task_by=random every task has every class: drop data.class_order")
        if self.task_by in ("superclass", "recording") and (
            self.tasks or self.classes or self.class_order != "default"
        ):
            raise ValueError(f"data.task_by={self.task_by} fixes the tasks: drop data.tasks and any class order")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("data.range is [black, white], and black must be the lower")
        if self.bands is not None and not 1 <= len(self.bands) <= 4:
            raise ValueError("data.bands takes one to four bands")
        if self.read_labelled != Arrangement() and not self.labelled:
            raise ValueError("data.read_labelled is for data.labelled. For data.root, the keys are under data.read")
        if self.labelled and self.folders == "classes":
            raise ValueError("with data.labelled, data.root's folders are tasks: drop data.folders")
        if self.labelled and (self.tasks or self.class_order != "default"):
            raise ValueError("with data.labelled the tasks are data.root's folders: drop data.tasks and class_order")
        return self
