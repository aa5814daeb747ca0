"""Each stage alone, beside what else could do its job."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from benchmarks.images import files_of
from benchmarks.peer import MultiView, loader
from benchmarks.timing import DEVICE, GPU, in_turns, race, seconds, sized
from benchmarks.workloads import WORKLOADS
from ucl_dist.config.schema import Train
from ucl_dist.data.shards.build import prepare
from ucl_dist.data.sources.decode import Reading, decode
from ucl_dist.data.sources.folders import images_in
from ucl_dist.data.views import pixels
from ucl_dist.data.views.recipes import DRAWS, random_recipes
from ucl_dist.data.views.render import render
from ucl_dist.engine.cpu import keep_freed_memory
from ucl_dist.engine.ranks import Ranks
from ucl_dist.evaluation import knn
from ucl_dist.policies.similarity import most_redundant
from ucl_dist.runtime.limits import cores


def reading(stored: int, work: Path) -> dict[str, float]:
    """Images a second, in random batches of 100 from the first shard, on all cores."""
    config = WORKLOADS[f"mcc_{stored}"].config(work)
    prepared = prepare(config.data)
    rng = np.random.default_rng(0)
    entry = prepared.manifest.entries[0]
    files = images_in(config.data.source / "train")
    total = len(entry.labels) // 100 * 100
    batches = rng.permutation(total).reshape(-1, 100)
    # As in a run, 32 px images stay on the device. Others are read anew: the cache holds three batches,
    # and each lap takes eight or more in the same order.
    resident = pixels.RESIDENT_BYTES if entry.largest <= 32 * 32 else 0
    with (
        patch.object(pixels, "RESIDENT_BYTES", resident),
        patch("ucl_dist.data.shards.reading.CACHE_BYTES", 3 * entry.largest * 300),
    ):
        store = pixels.Pixels(prepared, DEVICE, cores())

    def ours() -> None:
        for ids, upcoming in zip(batches, [*batches[1:], batches[0][:0]], strict=True):
            store.prefetch(np.concatenate([ids, upcoming]))
            images = store.get(ids)
            if resident:  # no pixel has moved so far
                images.pixels.unfold(0, 3 * entry.largest, 1).index_select(
                    0, pixels.upload(images.layout[:, 0], DEVICE)
                )

    with closing(store), ThreadPoolExecutor(cores()) as pool:
        contenders: dict[str, Any] = {
            "ours": ours,
            "pillow": lambda: list(pool.map(lambda path: Image.open(path).convert("RGB").size, files[:total])),
        }
        if entry.shard:
            from ffcv import Loader
            from ffcv.fields.decoders import SimpleRGBImageDecoder
            from ffcv.loader import OrderOption

            threads = torch.get_num_threads()
            pipelines = {"image": [SimpleRGBImageDecoder()], "label": None}
            stock = Loader(
                str(prepared.folder / entry.shard.file), 100, cores(), order=OrderOption.RANDOM, pipelines=pipelines
            )
            torch.set_num_threads(threads)
            contenders["ffcv_loader"] = lambda: sum(1 for _ in stock)
        return {name: total / time for name, time in race(contenders).items()}


def viewing(stored: int, work: Path) -> dict[str, float]:
    """Crops a second from decoded images, on all cores or on the GPU."""
    keep_freed_memory(not GPU)  # as a run does
    config = WORKLOADS[f"mcc_{stored}"].config(work)
    files = files_of(work, stored)
    views = config.views
    size = config.data.size
    rng = np.random.default_rng(0)
    count = sized(200 if GPU or size <= 32 else 10, 2)
    arrays = [decode(path.read_bytes(), Reading(512)) for path in files[:count]]
    images = pixels.pack(arrays, DEVICE)[np.arange(len(arrays)).repeat(views.count)]
    crops = len(images.layout)
    dtype = torch.bfloat16 if GPU else torch.float32

    def ours() -> float:
        def make() -> None:
            render(images, random_recipes(rng.random((crops, DRAWS)), images, views), views, size, dtype)

        make()
        return crops / seconds(make, 5)

    def torchvision() -> float:
        # A new loader each time: one that lived on would work ahead, and slow the others down, while they are timed.
        batches = loader(dataset, chunk=2)
        chunks = sized(100 if size <= 32 else 8 * cores(), 2)
        seconds(lambda: next(batches), 2 * cores())
        return 2 * views.count / seconds(lambda: next(batches).float(), chunks)

    dataset = MultiView(files, views, size, decoded=True)
    speeds = in_turns({"ours": ours, "torchvision": torchvision})

    if importlib.util.find_spec("kornia"):
        import kornia.augmentation as K

        pipeline = torch.nn.Sequential(
            K.RandomResizedCrop((size, size), views.area, views.ratio, views.interpolation, cropping_mode="resample"),
            K.RandomHorizontalFlip(views.flip),
            K.ColorJitter(views.brightness, views.contrast, views.saturation, views.hue, p=views.jitter),
            K.RandomGrayscale(p=views.grayscale),
            K.RandomGaussianBlur(2 * views.blur_radius + 1, views.blur_sigma, p=views.blur),
            K.RandomSolarize(0.0, 0.0, p=views.solarise),
            K.Normalize(views.mean, views.std),
        )
        batch = torch.tensor(np.stack(arrays), device=DEVICE).permute(0, 3, 1, 2) / 255
        batch = batch.repeat(views.count if size <= 32 else 1, 1, 1, 1)
        speeds["kornia"] = len(batch) / race({"kornia": lambda: pipeline(batch)}, sized(3, 1))["kornia"]
    return speeds


def eviction(small_step_seconds: float | None) -> dict[str, float | None]:
    """Seconds to take 100 items from 1,124, with the papers' features and with those of `small`."""
    wide, narrow = (F.normalize(torch.randn(1124, width, device=DEVICE)) for width in (1024, 128))
    laps = race({"seconds": lambda: most_redundant(wide, 100), "small_seconds": lambda: most_redundant(narrow, 100)})
    return {**laps, "small_step_seconds": small_step_seconds}


def neighbours() -> dict[str, float]:
    """Queries a second against a bank of 50,000 x 512, k = 50."""
    ranks = Ranks(Train())
    queries = F.normalize(torch.randn(sized(10_240 if GPU else 1024, 16), 512, device=DEVICE))
    rows = sized(50_000, 500)
    bank = knn.Bank(F.normalize(torch.randn(rows, 512, device=DEVICE)), np.arange(rows))
    labels = bank.ids % 10
    laps = race(
        {
            "ours": lambda: knn.predict(queries, bank, labels, 50, 0.07, ranks),
            "bare": lambda: [(chunk @ bank.features.T).topk(50) for chunk in queries.split(1024)],
        }
    )
    return {name: len(queries) / time for name, time in laps.items()}
