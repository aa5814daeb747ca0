"""Formats as their owners write them give the images, labels and splits that their owners' libraries read."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.data.sources.test_arrangements import IMAGES, archive, cell, parquet, png, table, write
from ucl_dist.config.data import Data
from ucl_dist.data.shards.build import prepare
from ucl_dist.data.sources import items
from ucl_dist.data.sources.every_image import every_image
from ucl_dist.data.sources.layouts import read_catalog

datasets = pytest.importorskip("datasets")
webdataset = pytest.importorskip("webdataset")


def pixels(image):
    return np.asarray(Image.open(io.BytesIO(image)) if isinstance(image, bytes) else image).tobytes()


def ours(root):
    catalog = read_catalog(Data(root=root))
    found = []
    for part in catalog.parts:
        labels = [catalog.classes[label] for label, count in part.runs for _ in range(count)]
        found += [(part.split, c, pixels(items.contents(item))) for c, item in zip(labels, part.items, strict=True)]
    assert len(found) == len(IMAGES)
    return sorted(found)


def theirs(splits):
    found = []
    for name, split in splits.items():
        feature = split.features["label"]
        text = feature.int2str if isinstance(feature, datasets.ClassLabel) else str
        found += [(name.replace("validation", "test"), text(row["label"]), pixels(row["image"])) for row in split]
    return sorted(found)


def in_memory(split):
    names = ["train", "red fox", "bus"]
    rows = [{"image": cell(n), "label": names.index(c)} for n, s, c in IMAGES if s == split]
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=names))
    return datasets.Dataset.from_list(rows, features)


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
def test_an_image_folder_with_metadata(ending):
    files = {f"{s}/{'xy'[n % 2]}/{n}.png": png(n) for n, s, _ in IMAGES}
    for split in "train", "test":
        rows = [{"file_name": f"{'xy'[n % 2]}/{n}.png", "label": c} for n, s, c in IMAGES if s == split]
        files[f"{split}/metadata.{ending}"] = (
            table(rows) if ending == "csv" else "\n".join(map(json.dumps, rows)).encode()
        )
    root = write(files, "folder")
    assert ours(root) == theirs(datasets.load_dataset("imagefolder", data_dir=str(root), cache_dir="cache"))


def test_a_hub_repository_whose_card_names_the_splits():
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n"
    for split, name in ("train", "first"), ("test", "second"):
        in_memory(split).to_parquet(f"repo/data/{name}-00000-of-00001.parquet")
        card += f"  - split: {split}\n    path: data/{name}-*\n"
    root = write({"README.md": f"{card}---\n![](assets/grid.png)".encode(), "assets/grid.png": png(139)}, "repo")
    assert ours(root) == theirs(datasets.load_dataset(str(root), cache_dir="cache"))


def test_a_dataset_that_was_saved_to_disk():
    saved = datasets.DatasetDict(train=in_memory("train"), validation=in_memory("test"))
    saved.save_to_disk("saved", num_shards={"train": 2, "validation": 1})
    assert ours("saved") == theirs(datasets.load_from_disk("saved"))


@pytest.mark.parametrize("ending", ["tar", "tar.gz"])
def test_a_brace_pattern_of_webdataset_shards(ending):
    for split in "train", "test":
        with webdataset.ShardWriter(f"{split}-%06d.{ending}", maxcount=5, verbose=0) as shards:
            for n, _, label in (image for image in IMAGES if image[1] == split):
                shards.write({"__key__": f"a/{n}", "png": png(n), "cls": len(label), "txt": f"picture {n}"})
    Path(f"train-000002.{ending}").write_bytes(b"not in the pattern")
    pattern = str(Path(f"{{train,test}}-{{000000..000001}}.{ending}").absolute())
    samples = webdataset.WebDataset(pattern, shardshuffle=False)
    expected = [(Path(one["__url__"]).name.split("-")[0], one["cls"].decode(), pixels(one["png"])) for one in samples]
    assert ours(pattern) == sorted(expected)
    assert [items.contents(item) for item in every_image(Path(pattern), Data())] == [png(n) for n, _, _ in IMAGES]


@pytest.mark.parametrize("ending", [".parquet", ".tar", ".tar.gz", ".zip"])
def test_a_pack_that_does_not_fit_in_memory_is_read_once_in_any_order(ending, monkeypatch):
    rng = np.random.default_rng(0)
    files = {f"{rng.integers(2**62):x}.png": png(100 + n % 30) + rng.bytes(50_000) for n in range(120)}
    rows = [{"image": {"bytes": content, "path": name}} for name, content in files.items()]
    pack = Path(f"2026-01{ending}")
    pack.write_bytes(parquet(rows) if ending == ".parquet" else archive(files, ending))
    monkeypatch.setattr(items, "CACHE_BYTES", 10**6)
    monkeypatch.setattr(items, "_spool", items._Spool())

    def read():
        return int(Path("/proc/self/io").read_text().split()[1])

    prepare(Data(root=write({"0.png": png(100), "1.png": png(101)}), loader="direct"))  # for what it imports
    before = read()
    prepare(Data(root=pack, loader="direct"))
    # What has to be read whole is read back from the spool once.
    assert (read() - before) / pack.stat().st_size < (2.6 if ending in (".parquet", ".tar.gz") else 1.6)
