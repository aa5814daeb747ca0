"""One small dataset, in many layouts and spellings, gives the same stream or a refusal, and never another stream.

A refusal must name a key that gives that stream.
"""

import csv
import io
import json
import re
import shlex
import tarfile
import tempfile
import zipfile
from datetime import date
from functools import cache
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.images import picture
from ucl_dist.config.data import Data
from ucl_dist.config.layering import stacked
from ucl_dist.data.sources.account import Account
from ucl_dist.data.sources.arranging import Wanted, arrange
from ucl_dist.data.sources.items import contents
from ucl_dist.data.sources.layouts import read_catalog
from ucl_dist.runtime.errors import UserError

CLASSES = ["bus", "red fox", "train"]
# Each image is its number, its split and its label.
IMAGES = [(n, split, label) for n, (split, label, _) in enumerate(product(("train", "test"), CLASSES, range(3)), 100)]
MONTHS = [date(2025, 4, 1), date(2025, 11, 1), date(2026, 1, 1), date(2026, 2, 1)]


@cache
def png(number):
    file = io.BytesIO()
    Image.fromarray(picture(number)).save(file, "PNG")
    return file.getvalue()


NUMBERS = {png(number): number for number in range(100, 140)}


def stream_of(root, *words):
    """The classes, and each part's split, labels and images."""
    catalog = read_catalog(Data(**stacked([], [f"data.root={root}", *words]).tree["data"]))
    parts = []
    for part in catalog.parts:
        labels = [catalog.classes[label] if label >= 0 else None for label, count in part.runs for _ in range(count)]
        parts.append(
            (part.split, [(label, NUMBERS[contents(item)]) for label, item in zip(labels, part.items, strict=True)])
        )
    return parts


def choices_in(error):
    lines = [line for line in str(error).splitlines() if line.startswith("  ")]
    return [shlex.split(found[0]) for line in lines if (found := re.search(r"'?data\.read\.\w+=.*", line))]


def readings(root, *words, depth=3):
    """The stream, or else those that the keys of the refusal lead to."""
    try:
        return [stream_of(root, *words)]
    except UserError as error:
        return [one for keys in choices_in(error) if depth for one in readings(root, *words, *keys, depth=depth - 1)]


def assert_is_read_as(expected, root):
    found = readings(root)
    if expected not in found:
        assert stream_of(root) == expected  # which shows the other stream, or the refusal that leads nowhere


def table(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def parquet(rows):
    pyarrow = pytest.importorskip("pyarrow")
    file = io.BytesIO()
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.Table.from_pylist(rows), file, row_group_size=4)
    return file.getvalue()


def archive(files, ending):
    file = io.BytesIO()
    if ending == ".zip":
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as zipped:
            for name, content in files.items():
                zipped.writestr(name, content)
        return file.getvalue()
    with tarfile.open(fileobj=file, mode="w" if ending == ".tar" else "w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return file.getvalue()


def write(files, root=None):
    root = Path(root or tempfile.mkdtemp(dir=".")).absolute()
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def gathered(pairs):
    groups = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups.items()


def cell(number):
    return {"bytes": png(number), "path": f"{number}.png"}


# Each takes images, the names of the label's and the split's columns, and gives files and the path to point at.
def in_folders(pattern):
    return lambda images, *_: ({pattern.format(n=n, s=s, c=c, half=n % 2): png(n) for n, s, c in images}, "")


def in_archive(ending):
    return lambda images, *_: (
        {f"set{ending}": archive({f"{s}/{c}/{n}.png": png(n) for n, s, c in images}, ending)},
        f"set{ending}",
    )


def in_list(path, listed, point_at="list.csv"):
    def make(images, label, split):
        rows = [{listed[0]: listed[1].format(n=n), label: c, split: s, "width": 12} for n, s, c in images]
        return {**{path.format(n=n): png(n) for n, _, _ in images}, "list.csv": table(rows, ";")}, point_at

    return make


def with_metadata(images, label, _):
    rows = gathered((s, {"file_name": f"part{n % 2}/{n}.png", label: c}) for n, s, c in images)
    files = {f"{s}/part{n % 2}/{n}.png": png(n) for n, s, _ in images}
    return {**files, **{f"{s}/metadata.csv": table(own) for s, own in rows}}, ""


def with_a_list_for_each_split(images, label, _):
    rows = gathered((s, {"id": n, label: c}) for n, s, c in images)
    return {**{f"images/{n}.png": png(n) for n, _, _ in images}, **{f"{s}.csv": table(own) for s, own in rows}}, ""


def in_shards(name):
    def make(images, label, _):
        files = {}
        for (split, shard), own in gathered(((s, 99 + n % 2), (n, c)) for n, s, c in images):
            members = {f"{n}.png": png(n) for n, _ in own}
            members |= {f"{n}.json": json.dumps({label: c, "url": f"u{n}"}).encode() for n, c in own}
            files[name.format(s=split, shard=shard)] = archive(members, ".tar")
        return files, ""

    return make


def in_parquet(name, columns):
    def make(images, label, split):
        rows = gathered(
            (
                name.format(s=s, c=c, label=label, split=split),
                {"image": cell(n), **dict([(label, c), (split, s)][:columns])},
            )
            for n, s, c in images
        )
        return {file: parquet(own) for file, own in rows}, ""

    return make


LAYOUTS = {
    "folders": in_folders("{s}/{c}/{n}.png"),
    "wrapped splits": in_folders("{s}/{s}/images/{c}/{n}.png"),
    "splits in classes": in_folders("{c}/{s}/{n}.png"),
    "storage above classes": in_folders("{s}/batch_{half}/{c}/{n}.png"),
    "storage below classes": in_folders("{s}/{c}/part{half}/{n}.png"),
    "zip": in_archive(".zip"),
    "tar": in_archive(".tar"),
    "compressed tar": in_archive(".tar.gz"),
    "list": in_list("img/{n}.png", ("Image Path", "img\\{n}.png")),
    "list of ids": in_list("img/{n}.png", ("image_id", "{n}")),
    "folder with a list": in_list("img/{n}.png", ("filename", "{n}.png"), point_at=""),
    "metadata": with_metadata,
    "lists": with_a_list_for_each_split,
    "shards": in_shards("{s}-{shard:03}.tar"),
    "shards in folders": in_shards("{s}/shard{shard}.tar"),
    "hub": in_parquet("data/{s}-00000-of-00001.parquet", 1),
    "one parquet": in_parquet("all.parquet", 2),
    "hive": in_parquet("{split}={s}/{label}={c}/part-0.parquet", 0),
}
SPLITS = [
    *(("train", "test"), ("Train", "Val"), ("training", "validation"), ("train", "dev"), ("train2017", "val2017")),
    *(("seg_train", "seg_test"), ("Training Set", "Test Set"), ("train", "holdout"), ("trainset", "testset")),
]
CLUTTER = {"README.md": b"![](banner.png)", "banner.png": png(139), "LICENSE": b"MIT", "__MACOSX/._a.png": b"\0"}


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=8)
@given(
    st.sampled_from(SPLITS),
    st.sampled_from(["label", "Labels", "class", "category", "class_name", "species"]),
    st.sampled_from(["split", "Subset", "set", "usage", "part"]),
    st.sampled_from(["", "download/v2/"]),
    st.booleans(),
    st.permutations(IMAGES),
)
def test_a_stream_of_classes(layout, splits, label, split, wrapper, is_littered, images):
    names = dict(zip(("train", "test"), splits, strict=True))
    files, inner = LAYOUTS[layout]([(n, names[s], c) for n, s, c in images], label, split)
    root = write({wrapper + name: content for name, content in {**files, **(CLUTTER if is_littered else {})}.items()})
    expected = [
        (split, [(c, n) for n, s, c in IMAGES if (s, c) == (split, name)]) for split in names for name in CLASSES
    ]
    assert_is_read_as(expected, root / wrapper / inner if inner else root)


DATES = [
    "%Y-%m",
    "%Y/%m",
    "%Y%m",
    "%b %Y",
    "%B_%Y",
    "%Y/%B",
    "%m-%Y",
    "%b-%y",
    "cam_%Y.%m.%d",
    "%d.%m.%Y",
    "%-m-%-d-%Y",
    "%B %-d, %Y",
    "%y%m%d",
    "KW%W_%Y",
]


@pytest.mark.parametrize("spelling", DATES)
@pytest.mark.parametrize("form", ["folders", "tars", "task", "month"])
def test_a_stream_of_months(spelling, form):
    months = {month.strftime(spelling): range(100 + 4 * i, 104 + 4 * i) for i, month in enumerate(MONTHS)}
    if form == "folders":
        root = write({f"{name}/{n}.png": png(n) for name, own in months.items() for n in own})
    elif form == "tars":
        root = write(
            {f"{name}-000001.tar": archive({f"{n}.png": png(n) for n in own}, ".tar") for name, own in months.items()}
        )
    else:
        rows = [{"path": f"{n}.png", form: name} for name in sorted(months) for n in months[name]]
        root = write({"list.csv": table(rows), **{f"{n}.png": png(n) for n in range(100, 116)}}) / "list.csv"
    assert_is_read_as([("train", [(None, n) for n in own]) for own in months.values()], root)


def tree(*folders):
    return {f"{folder}/{n}.png": png(100 + 2 * place + n) for place, folder in enumerate(folders) for n in (0, 1)}


def listed(**columns):
    count = len(next(iter(columns.values())))
    rows = [{"path": f"{n}.png", **{name: own[n % count] for name, own in columns.items()}} for n in range(4 * count)]
    return {"list.csv": table(rows), **{f"{n}.png": png(100 + n) for n in range(4 * count)}}


CARD = b"---\nconfigs:\n- config_name: a\n  data_files: a-*\n- config_name: b\n  data_files: b-*\n---\n"
LABELLED = parquet([{"image": cell(100 + n), "label": "ab"[n % 2]} for n in range(4)])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (tree("cat", "dog", "test"), "test looks like a split"),
        (tree("train/cat", "train/dog", "test/cat", "more/dog"), "more beside it"),
        (tree("train2014/a", "train2017/a", "val/a"), "name the same split"),
        (tree("part0", "part1"), "only store"),
        (tree("Nov", "Dec", "Jan"), "dates or tasks"),
        (tree("day1", "day2"), "dates or tasks"),
        (tree("photo/cat", "photo/dog", "sketch/cat", "sketch/dog"), "either level"),
        (tree("2026-01/cat", "2026-01/dog", "2026-02/cat", "2026-02/dog"), "either level"),
        ({**tree("a", "b"), "a/old.zip": archive({"1.png": png(130)}, ".zip")}, "both image files and packs"),
        (tree("train/x/abbey", "train/y/bar", "val/x/abbey", "val/y/bar"), "either level"),
        (tree("Dez 2025", "Mai 2026"), "dates or tasks"),
        (tree("Jan", "Feb", "Mär"), "dates or tasks"),
        (tree("Apr 2026", "Mai 2026", "Jun 2026"), "Mai 2026 seem to be dates"),
        (listed(task=["Jan", "Feb", "Mär"]), "seem to be dates"),
        (tree("a/abbey", "a/arch", "b/bar"), "only store"),
        (listed(label=["a", "b", "a|b"]), "several classes"),
        ({**tree("a", "b"), "val_rows.npy": b"\0"}, "may hold the splits"),
        ({"part-0.parquet": LABELLED, "_delta_log/0.json": b"{}"}, "Delta table"),
        ({"train-00001-of-00002.parquet": LABELLED}, "shard train-0 is not there"),
        ({f"{name}.{n}.png": png(100 + 3 * len(name) + n) for name in ("ox", "cat") for n in range(3)}, "file_prefix"),
        (tree("labelled/train/a", "labelled/train/b", "labelled/test/a", "months/2026-01"), "some images have a split"),
        (
            {**tree("2026-01", "2026-02"), "2026-01/0.json": b'{"task": "x"}', "2026-02/0.json": b'{"task": "x"}'},
            "different tasks",
        ),
        (tree("images", "masks"), "masks or copies"),
        ({**tree("a", "b"), "a/0_mask.png": png(130)}, "belong to another image"),
        ({**tree("a", "b"), "IMG_1.png": png(130)}, "IMG_1.png lies in none"),
        ({**tree("a", "b"), "c/clip.mp4": b"\0"}, "clip.mp4 may hold images"),
        ({**tree("a", "b"), "old.zip": archive({"1.png": png(130)}, ".zip")}, "may be classes or tasks"),
        ({**tree("images"), "labels.xlsx": b"\0"}, "labels.xlsx may hold the labels"),
        ({**tree("a", "b"), "train_test_split.txt": b"7 0\n8 1\n"}, "may hold the splits"),
        ({**tree("a", "b"), "l.csv": b"path,label\na/0.png,x\na/1.png,y\nb/0.png,x\nb/1.png,y\n"}, "different labels"),
        (tree("train/cat", "train/dog", "test/Cat"), "'cat' and 'Cat'|'Cat' and 'cat'"),
        (tree("1-2-2026", "2-1-2026"), "could be swapped"),
        (listed(label=["1", "1.0", "2"]), "only in spelling"),
        (listed(label=["007", "7", "2"]), "only in spelling"),
        *((listed(label=["a", "b", mark]), "none, or only") for mark in ("-1", "NA", "#N/A")),
        (listed(label=["a", "b"], is_valid=["True", "False"]), "is_valid may hold the splits"),
        (listed(label=["a", "a", "b", "b"], grupo=["uno", "dos"] * 2), "grupo may hold the splits"),
        *((tree("a", "b", name), f"only '{name}'") for name in ("to_sort", "unlabelled", "Unknown", "not labeled")),
        (tree("train_2026-01", "train_2026-02", "test_2026-01"), r"levels=\[split\+task\]"),
        (listed(label=["a", "b"], domain=["x", "y"]), "domain may hold the tasks"),
        (listed(category=["a", "a", "b"], target=["x", "y", "y"]), "several columns could be the label"),
        (listed(task=["Nov", "Dec", "Jan"]), "months without a year"),
        ({"a/train-0.parquet": LABELLED, "b/train-0.parquet": LABELLED}, "datasets of their own"),
        ({"a-0.parquet": LABELLED, "b-0.parquet": LABELLED, "README.md": CARD}, "several configs: a, b"),
        (
            {"s.tar": archive({f"{n}.{e}": png(100 + n) for n in (0, 1) for e in ("jpg", "png")}, ".tar")},
            "several images",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_two_readings_stop_the_command_and_a_key_that_it_names_settles_them(files, message):
    root = write(files)
    with pytest.raises(UserError, match=message):
        stream_of(root)
    assert readings(root)


@pytest.mark.parametrize(
    "files",
    [
        tree("train2017", "val2017"),
        {**tree("images/train", "images/val"), "labels/train/0.txt": b"0 .5 .5 .1 .1\n", "data.yaml": b"nc: 1"},
        {"00000/000000000.png": png(100), "00001/000010000.png": png(101), "00000_stats.json": b"{}"},
        {f"{98 + n * 2:03}.tar": archive({f"{n}.png": png(100 + n)}, ".tar") for n in (0, 1)},
        {
            f"{name}{n}.tar": archive({f"{n}.png": png(at + n)}, ".tar")
            for name, at in (("train", 100), ("test", 102))
            for n in (0, 1)
        },
    ],
)
def test_splits_and_shards_are_neither_classes_nor_tasks(files):
    assert stream_of(write(files)) == [("train", [(None, 100), (None, 101)])]


@pytest.mark.parametrize(
    "names", [["Audi A4 2012", "BMW M3", "May"], [f"c{n}" for n in range(20)], ["bus", "train"], ["tote", "note"]]
)
def test_classes_may_look_a_little_like_something_else(names):
    assert sorted(read_catalog(Data(root=write(tree(*names)))).classes) == sorted(names)


def test_a_stored_run_keeps_a_class_that_a_new_run_is_asked_about():
    data = Data(root=write(tree("a", "unknown")))
    data._known_classes = ("a", "unknown")
    assert read_catalog(data).classes == ["a", "unknown"]


@pytest.mark.parametrize("inner", ["{t}/{c}/{s}", "{t}/{s}/{s}", "{s}/{t}/{s}", "{t}"])
def test_no_key_of_a_refusal_leads_back_to_that_refusal(inner):
    names = product(("{s}/{s}", inner), ("north", "south"), "ab", ("train", "test"))
    root = write(tree(*sorted({pattern.format(t=t, c=c, s=s) for pattern, t, c, s in names})))

    def follow(keys, earlier):
        assert keys not in earlier
        try:
            stream_of(root, *map("=".join, keys.items()))
        except UserError as error:
            more = [{**keys, **dict(word.split("=") for word in choice)} for choice in choices_in(error)]
            return sum(follow(one, [*earlier, keys]) for one in more)
        return 1

    assert follow({"data.read.levels": "[task]"}, [])


def test_a_table_may_label_a_flat_split_with_the_names_of_class_folders():
    root = write({**tree("train/a", "train/b", "val/images"), "val/boxes.txt": b"0.png\tb\t3\n1.png\ta\t4\n"})
    assert stream_of(root)[2:] == [("test", [("a", 105)]), ("test", [("b", 104)])]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_link_in_a_tar_is_the_file_that_it_leads_to(mode):
    root = write(tree("2026-01"))
    (root / "2026-02").mkdir()
    (root / "2026-02/0.png").hardlink_to(root / "2026-01/0.png")
    (root / "2026-02/1.png").symlink_to("../2026-01/1.png")
    with tarfile.open("all.tar", mode) as tar:
        tar.add(root, ".")
    assert stream_of("all.tar") == [("train", [(None, 100), (None, 101)])] * 2


SPLIT_AND_LABELLED = list(enumerate(product(("fit", "fit", "score"), "ab"), 100))


def laid_out(pattern, fit="", score=""):
    names = {"fit": fit, "score": score}
    return {pattern.format(n=n, s=names[s], c=c).lstrip("/"): png(n) for n, (s, c) in SPLIT_AND_LABELLED}


def lines(pattern, *splits, **names):
    chosen = [(n, names.get(s), c) for n, (s, c) in SPLIT_AND_LABELLED if s in (splits or names)]
    return "".join(f"{pattern.format(n=n, s=s, c=c)}\n" for n, s, c in chosen).encode()


PLAIN = laid_out("{s}/{c}/{n}.png", "train", "test")
FLAT = laid_out("images/{n}.png")
SPANISH = {"fit": "entrenamiento", "score": "prueba"}
AS_PEOPLE_KEEP_THEM = {
    "foreign splits": laid_out("{s}/{c}/{n}.png", **SPANISH),
    "foreign splits in classes": laid_out("{c}/{s}/{n}.png", **SPANISH),
    "foreign splits and a list": {**laid_out("{s}/{n}.png", **SPANISH), "l.csv": lines("{n}.png,{c}", *SPANISH)},
    "a foreign column": {**FLAT, "l.csv": b"path,label,conjunto\n" + lines("{n}.png,{c},{s}", **SPANISH)},
    "foreign lists": {**FLAT, **{f"{name}.csv": lines("{n}.png,{c}", split) for split, name in SPANISH.items()}},
    "a test folder among classes": laid_out("{s}/{c}/{n}.png", score="test"),
    "a foreign test folder among classes": laid_out("{s}/{c}/{n}.png", score="prueba"),
    "a list of the test images alone": {**laid_out("{c}/{n}.png"), "testing_list.txt": lines("{c}/{n}.png", "score")},
    "iNaturalist": laid_out("{s}/{c}/{n}.png", "train_mini", "val"),
    "MXNet": {
        **laid_out("{c}/{n}.png"),
        "train.lst": lines("{n}\t0\t{c}/{n}.png", "fit"),
        "val.lst": lines("{n}\t0\t{c}/{n}.png", "score"),
    },
    "Pets": {
        **FLAT,
        **{f"annotations/trimaps/{n}.png": png(n + 20) for n, _ in SPLIT_AND_LABELLED},
        "annotations/trainval.txt": lines("{n} {c}", "fit"),
        "annotations/test.txt": lines("{n} {c}", "score"),
    },
    "Label Studio": {
        **FLAT,
        "export.csv": b"image,choice,split\n" + lines("/data/upload/1/{n}.png,{c},{s}", fit="train", score="test"),
    },
    "MVTec": {
        **{f"{'xy'[n % 2]}/{name}": content for n, (name, content) in enumerate(PLAIN.items())},
        **{f"{top}/ground_truth/a/0.png": png(130) for top in "xy"},
    },
    "splits and classes in one name": laid_out("{s}_{c}/{n}.png", "train", "test"),
    "DTD": {
        **laid_out("images/{c}/{n}.png"),
        "labels/train1.txt": lines("{c}/{n}.png", "fit"),
        "labels/test1.txt": lines("{c}/{n}.png", "score"),
        **{f"labels/train{fold}.txt": lines("{c}/{n}.png", "score") for fold in range(2, 11)},
        **{f"labels/test{fold}.txt": lines("{c}/{n}.png", "fit") for fold in range(2, 11)},
    },
    "beside its archive": {**PLAIN, "archive.zip": archive(PLAIN, ".zip")},
    "with Spark's leftovers": {**PLAIN, "train/a/_temporary/0/1.png": png(130)},
}


@pytest.mark.parametrize("name", AS_PEOPLE_KEEP_THEM)
def test_test_images_are_found_under_any_name(name):
    expected = [("train", [("a", 100), ("a", 102)]), ("train", [("b", 101), ("b", 103)])]
    expected += [("test", [("a", 104)]), ("test", [("b", 105)])]
    assert_is_read_as(expected, write(AS_PEOPLE_KEEP_THEM[name]))


def test_an_archive_of_other_images_with_the_same_names_is_not_passed_over():
    root = write({"0.png": png(100), "1.png": png(101), "more.zip": archive({"0.png": png(102)}, ".zip")})
    assert len(stream_of(root, "data.read.levels=[any]")[0][1]) == 3


@pytest.mark.parametrize("line", ["{n} {c}", "images/{n}.png {c}"])
def test_a_label_in_a_text_list_may_have_spaces(line):
    names = ["Cessna 172", "F/A 18"]
    text = "".join(f"{line.format(n=n, c=names[n % 2])}\n" for n, _ in SPLIT_AND_LABELLED)
    assert read_catalog(Data(root=write({**FLAT, "variants.txt": text.encode()}))).classes == names


@pytest.mark.parametrize("ending", [".tar", ".txt"])
def test_a_pack_or_a_list_for_each_class_gives_labels(ending):
    own = {"n01440764": range(100, 103), "n01443537": range(103, 106)}
    tars = {f"{c}.tar": archive({f"{n}.png": png(n) for n in own[c]}, ".tar") for c in own}
    lists = {**FLAT, **{f"{c}.txt": "".join(f"{n}.png\n" for n in own[c]).encode() for c in own}}
    expected = stream_of(write({f"{c}/{n}.png": png(n) for c in own for n in own[c]}))
    assert_is_read_as(expected, write(tars if ending == ".tar" else lists))


def test_a_file_whose_name_only_contains_the_letters_of_a_split_holds_none():
    assert len(stream_of(write({**tree("a", "b"), "latest.json": b"{}"}))) == 4


def test_a_labelled_set_is_offered_only_readings_with_labels():
    labelled = write(tree("photo/cat", "photo/dog", "sketch/cat", "sketch/dog"))
    with pytest.raises(UserError) as refusal:
        read_catalog(Data(root=write(tree("2026-01")), labelled=labelled))
    offered = re.findall(r"levels=\[(.*)\]", str(refusal.value))
    assert offered == ["label", "group,label", "any,label", "split,label", "label,split"]


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (("2026-01", "2026-02/images", "2026-02/masks"), r"(?s)masks or copies.*levels=\[task\]"),
        (("2026-02/test",), "only the split test"),
    ],
)
def test_a_run_that_goes_on_takes_neither_masks_nor_test_images(folders, message):
    with pytest.raises(UserError, match=message):
        arrange(Account(write(tree(*folders))), Wanted("tasks", within="."))


def test_the_account_counts_what_is_used_and_names_the_rest(messages):
    files = {**tree("train/a", "train/b", "test/a", "val/a"), "notes.pdf": b"%", "Thumbs.db": b"\0"}
    root = write({**files, "train/a/no_ending": png(130), "train/l.csv": b"path,author\na/0.png,me\n"})
    read_catalog(Data(root=root))
    assert messages.messages[0].splitlines() == [
        f"Read {root}: 9 image files.",
        "  Splits, from folders: train (5), test (2).",
        "  Labels, from folders: a (3), b (2).",
        "  Not used, files that are no images: notes.pdf.",
        "  Not used, columns: author.",
        "  Not used, splits: val (2).",
    ]


def test_a_list_that_is_not_shuffled_keeps_its_own_order():
    order = [(label, 100 + n) for label, n in zip("babbabaa", (7, 2, 5, 0, 1, 6, 3, 4), strict=True)]
    rows = [{"path": f"{n}.png", "label": label, "split": "train"} for label, n in order]
    rows.append({"path": "108.png", "label": "a", "split": "test"})
    root = write({"l.csv": table(rows), **{f"{n}.png": png(n) for n in range(100, 109)}}) / "l.csv"
    assert stream_of(root, "data.tasks=1", "stream.shuffle=false")[0] == ("train", order)
    assert stream_of(root, "data.tasks=1")[0] == ("train", sorted(order))
