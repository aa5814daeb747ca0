"""The same images give the same run in every form. The formats' own libraries write the files."""

import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import ucl_dist
from tests.images import write_classes, write_image
from tests.tiny import Tiny, assert_same_run
from ucl_dist.config.data import Data
from ucl_dist.data.shards.build import prepare
from ucl_dist.data.sources.layouts import read_catalog
from ucl_dist.runtime.errors import UserError

pytestmark = pytest.mark.usefixtures("without_reports")


def listed(root, *columns):
    """Each folder level below `root` is a column. The rows are shuffled."""
    paths = sorted(Path(root).rglob("*.png"))
    rows = [{"path": str(p), **dict(zip(columns, p.relative_to(root).parts, strict=False))} for p in paths]
    return [rows[i] for i in np.random.default_rng(0).permutation(len(rows))]


def as_csv(rows, name, encoding="utf-8", **dialect):
    with Path(name).open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return Path(name)


def as_tars(rows, name):
    webdataset = pytest.importorskip("webdataset")
    Path(name).mkdir()
    with webdataset.ShardWriter(f"{name}/shard-%06d.tar", maxcount=25, verbose=0) as shards:
        for row in rows:
            path, fields = Path(row["path"]), {key: value for key, value in row.items() if key != "path"}
            shards.write({"__key__": "/".join([*fields.values(), path.stem]), "png": path.read_bytes(), "json": fields})
    return Path(name)


def as_parquet(rows, name):
    datasets = pytest.importorskip("datasets")
    for split in {row.get("split", "train") for row in rows}:
        own = [row for row in rows if row.get("split", "train") == split]
        columns = {key: [row[key] for row in own] for key in own[0] if key not in ("path", "split")}
        images = [{"bytes": Path(row["path"]).read_bytes(), "path": Path(row["path"]).name} for row in own]
        table = datasets.Dataset.from_dict({"image": images, **columns}).cast_column("image", datasets.Image())
        if "label" in columns:
            table = table.cast_column("label", datasets.ClassLabel(names=sorted(set(columns["label"]), reverse=True)))
        table.to_parquet(f"{name}/data/{split}-00000-of-00001.parquet", batch_size=7)
    return Path(name)


FORMS = {"csv": lambda rows, name: as_csv(rows, f"{name}.csv"), "tars": as_tars, "parquet": as_parquet}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("loader", ["auto", "direct"])
def test_a_stream_of_classes_is_the_same_run(tiny, form, loader):
    packed = FORMS[form](listed(tiny.root, "split", "label"), "packed").absolute()
    before = sorted(packed.rglob("*"))
    run = Tiny(packed, Path("other").absolute()).train(f"data.loader={loader}")
    assert run.identity() == tiny.train().identity()
    assert_same_run(run, tiny.train(), exact=True)
    assert sorted(packed.rglob("*")) == before


@pytest.mark.parametrize("form", FORMS)
def test_unlabelled_tasks_and_a_held_out_labelled_set_are_the_same_data(tmp_path, form):
    photos = write_classes(tmp_path / "photos", ["2026-01", "2026-02"], [(".", 6)])
    labelled = write_classes(tmp_path / "labelled", "abc", [("x", 1), (".", 6)])
    shutil.rmtree(labelled / "x")
    shutil.copy(labelled / "a/0.png", labelled / "a/0 (1).png")
    packed = Data(
        root=FORMS[form](listed(photos, "task"), "stream"), labelled=FORMS[form](listed(labelled, "label"), "set")
    )
    folders, other = (prepare(data).manifest for data in (Data(root=photos, labelled=labelled), packed))
    assert (other.fingerprint, other.task_names) == (folders.fingerprint, ["2026-01", "2026-02"])


def test_packs_give_tasks_splits_and_labels_by_their_names_and_cls_members(messages):
    webdataset = pytest.importorskip("webdataset")
    for number, name in enumerate(
        ["photos/2026-01-000000", "photos/2026-01-000001", "photos/2026-02", "set/in-train-1000", "set/in-val-0000"]
    ):
        Path(name).parent.mkdir(exist_ok=True)
        with webdataset.TarWriter(f"{name}.tar") as tar:
            for i in range(4):
                content = write_image(Path("one.png"), [number, i]).read_bytes()
                tar.write({"__key__": f"{number}_{i}", "png": content, "seg.png": content, "cls": i % 2})
    catalog = read_catalog(Data(root="photos", labelled="set"))
    assert (catalog.task_names, catalog.classes) == (["2026-01", "2026-02"], ["0", "1"])
    assert [(part.split, len(part.items)) for part in catalog.parts] == [
        ("train", 8),
        ("train", 4),
        ("bank", 4),
        ("test", 4),
    ]
    os.truncate("photos/2026-02.tar", 4096)
    assert read_catalog(Data(root="photos", labelled="set")).task_names == ["2026-01"]
    assert "2026-02.tar is damaged or cut short" in messages.text
    os.truncate("set/in-val-0000.tar", 4096)
    with pytest.raises(UserError, match=r"in-val-0000\.tar is damaged or cut short"):
        read_catalog(Data(root="photos", labelled="set"))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: ("sep=;\n" + text.replace(",", ";")).encode(),
        lambda text: text.replace("/", "\\").replace("\n", "\r").encode(),
        lambda text: (
            text.replace("path,split,label", " Path , Split,LABEL").replace("\n", ",,\n") + ",,,,\n\n"
        ).encode(),
        lambda text: (text + text.partition("\n")[2]).replace(",", ", ").encode(),
    ],
)
def test_a_list_as_spreadsheets_save_it_is_the_clean_one(save):
    write_classes(Path("images"), ["é", "b"])
    text = as_csv(listed("images", "split", "label"), "clean.csv").read_text()
    Path("saved.csv").write_bytes(save(text))
    assert read_catalog(Data(root="saved.csv")) == read_catalog(Data(root="images"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"kind,size\ncat,3\n", "no column of list.csv names images"),
        (b"path,label\na.png,cat\nb.png,\n", "b.png none"),
        (b"path,label\na.png,cat\na.png,dog\n", "twice"),
        (b"path,label,split\na.png,cat,tran\nb.png,cat,train\n", "split 'tran'"),
        (b"path,label\na,b.png,cat\n", "line 2"),
        (b"path,label\na.png,caf\xe9\n", "UTF-8"),
        (b"path\n", "no images"),
        (b"path,label\na.png,x\ngone.png,x\nb.png,y\nlost.png,y\n", "gone.png.*: No such file"),
        (
            b"path\n" + b"".join(b"%d.png\n" % i for i in range(5000)),
            r"\A.*none of the 5,000 files.*\n.*images=.*\n.*\Z",
        ),
        (b'path,note\na.png,"blurry\nb.png,5"\n', "line 2, opens a quote"),
        (b'id,note\na,"blurry\nb,ok\n', "line 2, opens a quote"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_list_is_named(content, message):
    Path("list.csv").write_bytes(content)
    for name in "ab":
        write_image(Path(f"{name}.png"), ord(name))
    with pytest.raises(UserError, match=message):
        prepare(Data(root="list.csv", loader="direct"))


def test_a_task_column_makes_the_tasks_with_or_without_classes_of_their_own(tiny):
    rows = listed(tiny.root, "split", "label")
    own = [{**row, "task": f"t{'abcdef'.index(row['label']) // 2}"} for row in rows]
    assert read_catalog(Data(root=as_csv(own, "own.csv"))).parts == read_catalog(Data(root=tiny.root, tasks=3)).parts
    domains = as_csv(
        [{**row, "task": ("day", "night")[int(Path(row["path"]).stem) % 2]} for row in rows], "domains.csv"
    )
    results = ucl_dist.read_results(ucl_dist.train(ucl_dist.load_config("folder_seq", "debug", f"data.root={domains}")))
    assert (results["groups"], np.shape(results["knn"]["all_classes"]["matrix"])) == (["day", "night"], (2, 2))
    assert results["knn"]["all_classes"]["backward_transfer"] is not None


def test_a_class_may_have_any_name(tmp_path):
    names = [os.fsdecode(b"caf\xe9"), "test", "runs", "a b#c", "-1", "null"]
    root = write_classes(tmp_path / "set", names, [(".", 5)])
    run = Tiny(root, tmp_path).train("eval.bank_per_class=3", "data.read.levels=[label]", "data.read.missing=keep")
    assert sorted(run.results()["classes"]) == sorted(names)
