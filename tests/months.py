"""Months that arrive in a folder, and a stand-in for a run that takes their images and trains on nothing."""

from pathlib import Path

import numpy as np

from tests.images import picture, write_image
from ucl_dist.config.data import Data
from ucl_dist.data.shards.build import prepare
from ucl_dist.data.shards.learned import hold, settle
from ucl_dist.data.shards.prepared import Past
from ucl_dist.data.shards.reading import Reader
from ucl_dist.data.shards.seen import SEEN

PHOTOS = Path("photos")


def photo(number):
    return picture([77, number])


def upload(folder, numbers):
    return [write_image(PHOTOS / folder / f"{number}.png", [77, number]) for number in numbers]


def photos_under(folder, numbers):
    """Return the numbers of the photos whose pixels are in any file below a folder, raw or in an archive."""
    stored = []
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        stored.append(path.read_bytes())
        if stored[-1].startswith(b"PK"):
            with np.load(path) as arrays:
                stored += [arrays[name].tobytes() for name in arrays.files]
    return [number for number in numbers if any(photo(number).tobytes() in content for content in stored)]


class Updates:
    """Each call is one update, with the calls that `train` and `continue` make of the data."""

    def __init__(self, name="run", **keys):
        self.path = Path(name)
        self.data = Data(**{"root": PHOTOS, "shards": "shards", "loader": "direct", "folders": "auto", **keys})
        self.past = None

    def begin(self):
        self.prepared = prepare(self.past.before(self.data) if self.past else self.data)
        hold(self.prepared, self.path)
        return self.prepared

    def end(self):
        settle(self.prepared, self.path)
        self.past = Past(self.prepared.manifest, True, self.path / "memory.npz", self.path / SEEN)

    def __call__(self):
        """Return the new tasks, each with the numbers of its photos, which are told by their pixels."""
        prepared = self.begin()
        reader = Reader(prepared)
        numbers = {photo(number).tobytes(): number for number in range(60)}
        tasks = {}
        for task, name in list(enumerate(prepared.manifest.task_names))[prepared.past_parts :]:
            images = reader.images(range(reader.starts[task], reader.starts[task + 1]))
            tasks[name] = [numbers.get(image.tobytes()) for image in images]
        self.end()
        return tasks

    @property
    def is_rejected(self):
        return any(arrival.is_rejected for arrival in self.prepared.arrivals)
