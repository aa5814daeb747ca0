"""Streamed pixels reach a GPU from the slots that they were decoded into."""

from collections import deque
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image

from ucl_dist.data.shards import reading
from ucl_dist.data.shards.build import prepare
from ucl_dist.data.views import pinned, pixels
from ucl_dist.experiments.loading import load_config

pytestmark = pytest.mark.gpu
SLOT = 3 * 6 * 8  # bytes


class LateDevice:
    """It makes each copy as late as CUDA may: when the host waits for an event behind it."""

    def __init__(self):
        self.queue = deque()
        self.copy = torch.Tensor.copy_

    def queue_copy(self, target, source, non_blocking=False):
        if target.is_cuda and non_blocking:
            self.queue.append((target, source))
            return target
        return self.copy(target, source)

    def catch_up(self, event=None):
        while event in self.queue if event else self.queue:
            work = self.queue.popleft()
            if not isinstance(work, Event):
                self.copy(*work)


class Event:
    def __init__(self, device):
        self.device = device

    def record(self):
        self.device.queue.append(self)

    def query(self):
        return self not in self.device.queue

    def synchronize(self):
        self.device.catch_up(self)


@pytest.mark.parametrize("sizes", [[(6, 8)], [(6, 8), (8, 6), (3, 5)]], ids=["alike", "ragged"])
def test_no_slot_is_written_again_before_the_device_has_read_it(sizes):
    rng = np.random.default_rng(0)
    expected = [rng.integers(0, 256, (*sizes[i % len(sizes)], 3), np.uint8) for i in range(30)]
    for i, image in enumerate(expected):
        path = Path("images", "train" if i < 28 else "test", "ab"[i // 14 if i < 28 else i % 2], f"{i:02}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    prepared = prepare(load_config(["folder_seq"], ["data.root=images", "data.tasks=1", "data.loader=direct"]).data)
    device = LateDevice()
    taken = []
    with (
        patch.object(pixels, "RESIDENT_BYTES", 0),
        patch.object(reading, "CACHE_BYTES", 10 * SLOT),
        patch.object(pinned, "BLOCK_BYTES", 4 * SLOT),
        patch.object(torch.cuda, "Event", lambda: Event(device)),
        patch.object(torch.Tensor, "copy_", lambda *tensors, **options: device.queue_copy(*tensors, **options)),
        closing(pixels.Pixels(prepared, torch.device("cuda"), workers=3)) as store,
    ):
        for ids in rng.integers(0, 28, (20, 7)):
            taken.append((ids, store.get(ids)))
            store.prefetch(rng.integers(0, 28, 3))
    assert device.queue  # so the host did not wait for every copy
    device.catch_up()
    for ids, images in taken:
        for id_, (offset, height, width) in zip(ids, images.layout, strict=True):
            found = images.pixels[offset : offset + 3 * height * width].view(height, width, 3)
            assert np.array_equal(found.cpu(), expected[id_])
