"""FFCV's own writer, with a process on every core. Arguments: the dataset, the output folder, and `raw` or `jpg`."""

import multiprocessing
import os
import sys
from pathlib import Path

from ffcv.fields import IntField, RGBImageField
from ffcv.writer import DatasetWriter
from torchvision.datasets import ImageFolder

if __name__ == "__main__":
    root, out, mode = sys.argv[1:]
    Path(out).mkdir()
    for split in ("train", "test"):
        fields = {"image": RGBImageField(mode, max_resolution=512, jpeg_quality=90), "label": IntField()}
        writer = DatasetWriter(f"{out}/{split}.beton", fields, num_workers=len(os.sched_getaffinity(0)))
        writer.from_indexed_dataset(ImageFolder(f"{root}/{split}"))
    if multiprocessing.parent_process() is None:  # at the toy size it runs inside the benchmark's own process
        os._exit(0)  # on one core, Numba's threads hang at the exit of a process that has forked
