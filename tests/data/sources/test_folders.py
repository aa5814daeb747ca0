"""A user's own folders, as people keep them."""

import os
import shutil
import unicodedata
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.images import write_classes, write_image
from tests.tiny import Tiny
from ucl_dist.config.data import Data
from ucl_dist.data.shards.build import prepare
from ucl_dist.data.sources import folders
from ucl_dist.data.sources.copies import without_copies
from ucl_dist.data.sources.layouts import read_catalog
from ucl_dist.runtime.errors import UserError


@pytest.fixture
def root(tmp_path):
    return write_classes(tmp_path / "download" / "set", ["cat", "dog", "café au lait"], (("train", 11), ("test", 2)))


def fingerprint(root, **keys):
    return prepare(Data(root=root, loader="direct", **keys)).manifest.fingerprint


def tasks(root, **keys):
    catalog = read_catalog(Data(root=root, **keys))
    return [[catalog.classes[label] for label, _ in part.runs] for part in catalog.parts if part.split == "train"]


def litter(root):
    for folder in (root.parent, root, root / "train", root / "train" / "cat", root / "test"):
        for name in (".DS_Store", "._0.png", "Thumbs.db", "notes.txt", "desktop.ini"):
            (folder / name).write_bytes(b"\0")
        for name in ("__MACOSX", ".ipynb_checkpoints", "@eaDir", "$RECYCLE.BIN", "lost+found"):
            write_image(folder / name / "0.png", 0)
    write_image(root / "train" / "cover.png", 0)


def rename_files(root, suffix):
    for path in list(root.rglob("*.png")):
        path.rename(path.with_suffix(suffix))


def nest(root):
    for i in (1, 5, 10):
        (root / "train" / "cat" / "more" / str(-i)).mkdir(parents=True)
        (root / "train" / "cat" / f"{i}.png").rename(root / "train" / "cat" / "more" / str(-i) / f"{i}.png")


def link(root):
    for path in (root / "train" / "dog", root / "test" / "cat" / "0.png"):
        path.symlink_to(path.rename(root.parent.parent / path.name))
    (root / "train" / "cat" / "loop").symlink_to(root / "train" / "cat")
    (root / "train" / "cat" / "up").symlink_to(root)


def decompose(root):
    path = root / "train" / "café au lait"
    path.rename(path.with_name(unicodedata.normalize("NFD", path.name)))


@pytest.mark.parametrize(
    "change",
    [
        litter,
        nest,
        link,
        decompose,
        lambda root: rename_files(root, ".PNG"),
        lambda root: rename_files(root, ".JPEG"),
        lambda root: (root / "train").rename(root / "Train"),
        lambda root: (root / "test").rename(root / "valid"),
        lambda root: (root / "test").rename(root / "Validation"),
        lambda root: write_image((root / "test").rename(root / "val").with_name("test") / "unlabelled.png", 0),
        lambda root: [path.rename(root / f"seg_{path.name}") for path in list(root.iterdir())],
        lambda root: (root / "test").rename(root / "dev"),
        lambda root: (root / "annotations").mkdir(),
        lambda root: [path.chmod(0o555) for path in [root, *root.rglob("*")]],
    ],
)
def test_these_change_nothing(root, change):
    before = fingerprint(root)
    change(root)
    listing = sorted(root.rglob("*"))
    assert fingerprint(root) == fingerprint(root.parent) == before
    assert sorted(root.rglob("*")) == listing


def test_the_file_systems_order_changes_nothing(root, monkeypatch):
    before, scandir = read_catalog(Data(root=root)), os.scandir

    @contextmanager
    def backwards(folder):
        yield list(scandir(folder))[::-1]

    monkeypatch.setattr(os, "scandir", backwards)
    assert read_catalog(Data(root=root)) == before
    assert [Path(path).stem for path in before.parts[0].items] == [str(i) for i in range(11)]


def test_clips_that_repeat_their_frame_names_stay_whole(tmp_path):
    paths = [write_image(tmp_path / clip / f"{frame}.png", 0) for clip in ("clip2", "clip10") for frame in (9, 10)]
    assert folders.images_in(tmp_path) == [str(path) for path in paths]


def test_without_a_test_split_a_seeded_share_is_held_out(root):
    def split(**keys):
        parts = read_catalog(Data(root=root / "train", **keys)).parts
        return [{path for part in parts if part.split == name for path in part.items} for name in ("train", "test")]

    train, test = split()
    assert (len(train), len(test), train & test) == (27, 6, set())
    assert split() == split(tasks=2) != split(split_seed=1)
    shutil.rmtree(root / "test")
    assert fingerprint(root) == fingerprint(root / "train")


def test_copies_of_an_image_never_end_on_both_sides_of_the_held_out_split(root, messages):
    clean, cats = fingerprint(root / "train"), root / "train" / "cat"
    for i in range(11):
        shutil.copy(cats / f"{i}.png", cats / (f"{i} (1).png" if i % 2 else f"Copy of {i}.png"))
    (cats / "link to 0.png").symlink_to(cats / "0.png")
    assert fingerprint(root / "train") == clean
    assert "Left out 12 copies" in messages.text
    data = Data(root=root / "train")
    data._keeps_copies = True
    parts = read_catalog(data).parts
    assert sum(len(part.items) for part in parts) == 33 + 12


@given(st.lists(st.tuples(st.sampled_from([b"", b"a", b"b"]), st.sampled_from([b"", b"c", b"d"])), max_size=8))
def test_only_files_that_are_equal_throughout_count_as_copies(tmp_path, ends):
    contents = [start + bytes(2000) + end for start, end in ends]
    paths = [str(tmp_path / f"{i}.bmp") for i in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        Path(path).write_bytes(content)
    assert [Path(path).read_bytes() for path in without_copies(paths)] == list(dict.fromkeys(contents))


def test_a_run_from_inside_its_dataset_can_be_repeated(root, monkeypatch):
    monkeypatch.chdir(root / "train")
    inside = Tiny(Path.cwd(), Path.cwd())
    for name in (None, "out"):
        first = inside.train("data.shards=null", "train.stop_after=1", name=name)
        assert inside.train("data.shards=null", "train.stop_after=2", name=name) == first


def test_a_class_may_be_called_train(tmp_path):
    assert tasks(write_classes(tmp_path, ["bus", "train"], (("vehicles", 3),))) == [["bus"], ["train"]]


def test_tasks_need_not_divide_the_classes_and_follow_name_seed_or_list(tmp_path):
    root = write_classes(tmp_path / "set", [f"c{i}" for i in (1, 2, 3, 10, 11)], (("train", 1), ("test", 1)))
    assert tasks(root, tasks=3) == [["c1", "c2"], ["c3", "c10"], ["c11"]]
    assert tasks(root) != tasks(root, class_order="seed") == tasks(root, class_order="seed")
    for content in (b"c10\nc1\nc3\n", b"\xef\xbb\xbfc10\r\n\r\n c1 \r\nc3"):
        (tmp_path / "order.txt").write_bytes(content)
        assert tasks(root, tasks=2, classes=tmp_path / "order.txt") == [["c10", "c1"], ["c3"]]
        assert read_catalog(Data(root=root, classes=tmp_path / "order.txt")).classes == ["c1", "c3", "c10"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / "train" / "eel").mkdir(), r"no images in .*train/eel"),
        (lambda root: [path.unlink() for path in list(root.glob("test/*/*"))], "no test images in test/"),
        (lambda root: shutil.rmtree(root / "train" / "dog"), "no training images of the class dog"),
        (lambda root: [shutil.rmtree(path) for path in root.iterdir()], "set holds no images"),
        (lambda root: shutil.rmtree(root), "no folder .*set"),
        (
            lambda root: (
                [path.rename(root / path.name) for path in list(root.glob("train/*"))] + [(root / "train").rmdir()]
            ),
            "looks like a split",
        ),
        (lambda root: (root / "test").rename(root / "holdout"), r"data.read.test=\[holdout\]"),
        (lambda root: (root / "train" / "eel").symlink_to("/nowhere"), "eel is a broken link"),
        (lambda root: shutil.copytree(root / "train", root / "Training"), "name the same split"),
    ],
)
def test_a_faulty_folder_is_named(root, damage, message):
    damage(root)
    with pytest.raises(UserError, match=message):
        read_catalog(Data(root=root))


def test_a_folder_of_datasets_is_not_taken_for_classes(root):
    shutil.copytree(root, root.with_name("other"))
    with pytest.raises(UserError, match="Point at one of them"):
        read_catalog(Data(root=root.parent))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cat\neel", "no training images of the class eel"),
        ("cat\ndog\ncat", "cat more than once"),
        ("\n", "names no class"),
    ],
)
def test_a_faulty_class_list_is_named(root, tmp_path, text, message):
    (tmp_path / "list.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        read_catalog(Data(root=root, classes=tmp_path / "list.txt"))


def test_more_images_than_the_limit_are_refused_while_listing(root, monkeypatch):
    monkeypatch.setattr(folders, "MAX_IMAGES", 20)
    with pytest.raises(UserError, match="limit of 20 images"):
        read_catalog(Data(root=root))
