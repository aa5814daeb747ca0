"""Public datasets in their official layouts: real samples where there are any, generated ones elsewhere."""

import gzip
import hashlib
import pickle
import shutil
import struct
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from torchvision import datasets

from tests.images import write_classes, write_image
from ucl_dist.config.data import Data
from ucl_dist.data.sources.download import PUBLISHED, PublishedFile
from ucl_dist.data.sources.layouts import cifar, read_catalog
from ucl_dist.data.sources.layouts.imagenet import CMC, DEVKIT, listed_wnids
from ucl_dist.experiments.loading import load_config
from ucl_dist.runtime.errors import UserError

# The superclass of each of CIFAR-100's labels.
COARSE = """4 1 14 8 0 6 7 7 18 3 3 14 9 18 7 11 3 9 7 11 6 11 5 10 7 6 13 15 3 15 0 11 1 10 12 14 16 9 11 5
5 19 8 8 15 13 14 17 18 10 16 4 17 4 2 0 17 4 18 17 10 3 2 12 12 16 12 1 9 19 2 10 0 1 16 12 9 13 15 13
16 19 2 4 6 19 5 5 8 19 18 1 2 15 6 0 17 8 14 13"""
ONE_EACH = (("train", 1), ("val", 1))


def catalog(preset, root, *keys):
    return read_catalog(load_config([preset], [f"data.root={root}", *keys]).data)


def labels(found, split="train"):
    return [[label for label, count in part.runs if count] for part in found.parts if part.split == split]


def by_class(found, split):
    images = {}
    for part in (part for part in found.parts if part.split == split):
        for label, item in zip(np.repeat(*np.array(part.runs).T), part.items, strict=True):
            images.setdefault(found.classes[label], []).append(Path(item).stem if isinstance(item, str) else item)
    return images


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def test_real_cifar10_folders(real):
    found = catalog("cifar10_split", real("cifar10").parent)
    assert labels(found) == labels(found, "test") == np.arange(10).reshape(5, 2).tolist()
    assert found.classes[:2] == ["airplane", "automobile"]
    assert [len(part.items) for part in found.parts] == [4000] * 5 + [1000] * 5


@pytest.mark.parametrize(
    "names", [cifar.NAMES["cifar100"], [str(label) for label in range(100)]], ids=["names", "numbers"]
)
def test_cifar100_goes_by_superclass_online_and_by_label_offline(tmp_path, names):
    root = write_classes(tmp_path / "set", names, ONE_EACH, side=2)
    coarse = np.array(COARSE.split(), int)
    assert labels(catalog("cifar100_seq", root)) == [np.flatnonzero(coarse == task).tolist() for task in range(20)]
    assert labels(catalog("cifar100_split", root)) == np.arange(100).reshape(20, 5).tolist()


def test_cifar_folders_under_other_names_are_refused(tmp_path):
    names = ["plane", "car", *cifar.NAMES["cifar10"][2:]]
    with pytest.raises(UserError, match="class airplane, automobile"):
        catalog("cifar10_seq", write_classes(tmp_path / "set", names, ONE_EACH))


@pytest.fixture
def python_cifar10(tmp_path, monkeypatch):
    """Ten images in each official file, with their checksums taken as the official ones."""
    folder = tmp_path / "cifar10" / "cifar-10-batches-py"
    folder.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(0, 256, (10, 3072), dtype=np.uint8)
    contents = {name: {"data": pixels, "labels": list(range(9, -1, -1))} for name in ("data_batch_1", "test_batch")}
    for name, content in {**contents, "batches.meta": {"label_names": cifar.NAMES["cifar10"]}}.items():
        (folder / name).write_bytes(pickle.dumps(content))
    monkeypatch.setattr(datasets.CIFAR10, "train_list", [["data_batch_1", md5(folder / "data_batch_1")]])
    monkeypatch.setattr(datasets.CIFAR10, "test_list", [["test_batch", md5(folder / "test_batch")]])
    monkeypatch.setitem(datasets.CIFAR10.meta, "md5", md5(folder / "batches.meta"))
    return folder, pixels[0].reshape(3, 32, 32).transpose(1, 2, 0)


def test_cifar_pickles_are_read_from_any_level(python_cifar10, tmp_path):
    folder, truck = python_cifar10
    (tmp_path / "cifar100").mkdir()
    for root in (folder, folder.parent, tmp_path):
        assert np.array_equal(by_class(catalog("cifar10_seq", root), "train")["truck"], [truck])


def test_a_pickle_without_the_official_checksum_is_never_loaded(python_cifar10, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    for name in ("batches.meta", "test_batch", "data_batch_1"):
        (python_cifar10[0] / name).write_bytes(pickle.dumps(Trap()))
        with pytest.raises(UserError, match="official checksum"):
            catalog("cifar10_seq", python_cifar10[0])
    assert not (tmp_path / "ran").exists()


def test_cifar100s_binary_records(tmp_path):
    for name, count in (("train.bin", 50_000), ("test.bin", 10_000)):
        records = np.zeros((count, 3074), np.uint8)
        records[:, 1] = records[:, 2 + 1024 + 32 + 2] = np.arange(count) % 100  # green, in row 1 and column 2
        records.tofile(tmp_path / name)
    bee = by_class(catalog("cifar100_seq", tmp_path), "test")["bee"]
    assert (len(bee), bee[0][1, 2].tolist(), bee[0].sum()) == (100, [0, 6, 0], 6)
    (tmp_path / "test.bin").write_bytes(b"\0" * 3074)
    with pytest.raises(UserError, match=r"test\.bin is missing or cut short"):
        catalog("cifar100_seq", tmp_path)


@pytest.fixture
def mirror(python_cifar10, tmp_path, monkeypatch):
    """CIFAR-10's archive on a server of the test's own."""
    archive = tmp_path / "site" / "cifar-10-python.tar.gz"
    archive.parent.mkdir()
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(python_cifar10[0], python_cifar10[0].name)
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=archive.parent))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setitem(
        PUBLISHED, "cifar10", [PublishedFile(f"http://127.0.0.1:{server.server_port}/{archive.name}", md5(archive))]
    )
    yield archive
    server.shutdown()
    server.server_close()


def test_a_dataset_is_downloaded_only_on_request_and_never_by_a_job(mirror, tmp_path, monkeypatch):
    root = tmp_path / "new"
    with pytest.raises(UserError, match=r"data.download=true[\s\S]*put it in .*new[\s\S]*cifar-10-python.tar.gz"):
        catalog("cifar10_seq", root)
    with monkeypatch.context() as job:
        job.setenv("SLURM_JOB_ID", "7")
        with pytest.raises(UserError, match="never downloads"):
            catalog("cifar10_seq", root, "data.download=true")
    assert not root.exists()
    assert len(catalog("cifar10_seq", root, "data.download=true").classes) == 10
    mirror.unlink()
    assert len(catalog("cifar10_seq", root, "data.download=true").classes) == 10


def test_a_failed_download_leaves_no_file_and_says_what_to_put_where(mirror, tmp_path):
    mirror.write_bytes(b"something else")
    with pytest.raises(UserError, match="checksum differs"):
        catalog("cifar10_seq", tmp_path / "new", "data.download=true")
    mirror.unlink()
    with pytest.raises(UserError, match=r"Cannot download[\s\S]*put it in"):
        catalog("cifar10_seq", tmp_path / "new", "data.download=true")
    assert not list((tmp_path / "new").glob("*cifar*"))


def test_real_imagenet100_has_imais_tasks(real):
    found = catalog("imagenet100_seq", real("imagenet100"))
    assert found.classes == sorted(CMC)
    assert [found.classes[label] for task in labels(found) for label in task] == CMC
    assert (CMC[0], CMC[10], CMC[99]) == ("n01978455", "n13040303", "n03764736")


@pytest.fixture
def flat_imagenet(tmp_path):
    """Kaggle's tree with the 100 classes and one more, and the wnid of each flat validation image."""
    base, wnids = tmp_path / "imagenet" / "ILSVRC" / "Data" / "CLS-LOC", [*CMC, "n09999999"]
    write_classes(base, wnids, ONE_EACH[:1], side=2)
    (tmp_path / "imagenet" / "ILSVRC" / "Annotations").mkdir()
    truth = {f"ILSVRC2012_val_{i + 1:08d}": wnid for i, wnid in enumerate(wnids[::-1])}
    for stem in truth:
        write_image(base / "val" / f"{stem}.JPEG", 0, 2, 2)
    return tmp_path / "imagenet", truth


def assert_labelled(root, truth):
    found = by_class(catalog("imagenet100_seq", root), "test")
    assert found == {wnid: [stem] for stem, wnid in truth.items() if wnid in CMC}


@pytest.mark.parametrize(("start", "comma", "end"), [("", ",", "\n"), ("\ufeff", ";", "\r\n\r\n")])
def test_flat_validation_images_with_kaggles_table(flat_imagenet, start, comma, end):
    root, truth = flat_imagenet
    with pytest.raises(UserError, match=r"Put LOC_val_solution\.csv"):
        catalog("imagenet100_seq", root)
    rows = [f"{stem}{comma}{wnid} 85 1 499 272 n00000000 1 2 3 4" for stem, wnid in sorted(truth.items(), reverse=True)]
    (root / "LOC_val_solution.csv").write_text(start + end.join([f"ImageId{comma}PredictionString", *rows]))
    assert_labelled(root, truth)
    (root / "LOC_val_solution.csv").write_text("\n".join(rows[1:]))
    with pytest.raises(UserError, match="no label for ILSVRC2012_val_00000101"):
        catalog("imagenet100_seq", root)


def test_flat_validation_images_with_the_devkit_whose_ids_are_not_ranks(flat_imagenet):
    root, truth = flat_imagenet
    ids = {wnid: i + 1 for i, wnid in enumerate(np.random.default_rng(0).permutation(list(truth.values())))}
    (root / DEVKIT / "data").mkdir(parents=True)
    synsets = np.array(
        [(i, wnid, "words") for wnid, i in ids.items()], [("ILSVRC2012_ID", "O"), ("WNID", "O"), ("words", "O")]
    )
    scipy.io.savemat(root / DEVKIT / "data" / "meta.mat", {"synsets": synsets[:, None]})
    (root / DEVKIT / "data" / "ILSVRC2012_validation_ground_truth.txt").write_text(
        "\n".join(str(ids[w]) for w in truth.values())
    )
    assert_labelled(root, truth)
    shutil.make_archive(root / DEVKIT, "gztar", root, DEVKIT)
    shutil.rmtree(root / DEVKIT)
    assert_labelled(root, truth)


def test_another_imagenet100_is_explained_and_then_usable(tmp_path):
    wnids = [f"n{i:08d}" for i in range(100)]
    root = write_classes(tmp_path / "set", wnids, ONE_EACH, side=2)
    with pytest.raises(UserError, match=r"Four different subsets[\s\S]*data.classes=FILE"):
        catalog("imagenet100_seq", root)
    (tmp_path / "list.txt").write_text("\n".join(f"{wnid} some, words" for wnid in wnids[::-1]))
    found = catalog("imagenet100_seq", root, f"data.classes={tmp_path / 'list.txt'}")
    assert (found.classes, labels(found)[0]) == (wnids, list(range(99, 89, -1)))
    with pytest.raises(UserError, match="100 classes, not 1,000"):
        catalog("imagenet1k_seq", root)


def test_imagenet1k(tmp_path):
    root = write_classes(tmp_path / "set", [f"n{i:08d}" for i in range(1000)], ONE_EACH, side=2)
    assert labels(catalog("imagenet1k_seq", root)) == np.arange(1000).reshape(10, 100).tolist()


def test_real_tiny_imagenet_uses_its_first_100_classes_and_its_annotations(real):
    root = real("tiny-imagenet-200")
    found = catalog("tinyimagenet_split", root.parent)
    assert found.classes == sorted((root / "wnids.txt").read_text().split())[:100]
    assert labels(found) == np.arange(100).reshape(20, 5).tolist()
    truth = dict(line.split("\t")[:2] for line in (root / "val" / "val_annotations.txt").read_text().splitlines())
    test = by_class(found, "test")
    assert [[truth[f"{stem}.JPEG"] for stem in stems] for stems in test.values()] == [[wnid] * 4 for wnid in test]


@pytest.fixture(scope="module")
def core50(tmp_path_factory):
    root = tmp_path_factory.mktemp("core") / "core50_128x128"
    for s in range(1, 12):
        for o in range(1, 51):
            (root / f"s{s}" / f"o{o}").mkdir(parents=True)
            for frame in (1, 0):
                (root / f"s{s}" / f"o{o}" / f"C_{s:02d}_{o:02d}_{frame:03d}.png").touch()
    return root


def test_core50_is_in_temporal_order_with_the_official_test_recordings(core50):
    found = catalog("core50_seq", core50.parent)
    assert labels(found) == [[label] for label in range(50)]
    assert by_class(found, "train")["o10"] == [
        f"C_{s:02d}_10_{f:03d}" for s in (1, 2, 4, 5, 6, 8, 9, 11) for f in (0, 1)
    ]
    assert by_class(found, "test")["o2"] == [f"C_{s:02d}_02_{f:03d}" for s in (3, 7, 10) for f in (0, 1)]


def test_core50_by_category_and_by_recording(core50):
    phones = by_class(catalog("core50_seq", core50, "data.label_by=category"), "test")["mobile phone"]
    assert {int(stem[5:7]) for stem in phones} == {6, 7, 8, 9, 10}
    found = catalog("core50_recordings", core50)
    assert (labels(found), labels(found, "test"), found.tasks_own_classes) == (
        [list(range(50))] * 8,
        [list(range(50))],
        False,
    )
    assert {Path(path).name[:4] for path in found.parts[2].items} == {"C_04"}


def test_core50s_zip_is_checked_and_unpacked(core50, tmp_path, monkeypatch):
    archive = Path(shutil.make_archive(tmp_path / "core50" / core50.name, "zip", core50.parent, core50.name))
    with pytest.raises(UserError, match="checksum differs"):
        catalog("core50_seq", archive.parent)
    monkeypatch.setitem(PUBLISHED, "core50", [PublishedFile(archive.name, md5(archive))])
    assert by_class(catalog("core50_seq", archive.parent), "test") == by_class(catalog("core50_seq", core50), "test")


def test_real_core50_frames_are_read_and_missing_objects_are_named(real, tmp_path):
    root = real("core50_128x128")
    with pytest.raises(UserError, match=r"no training images of the class o\d+"):
        catalog("core50_seq", root)
    tested = {path.parent.name for path in root.glob("s[37]/*/*.png")}
    both = tested & {path.parent.name for path in root.glob("s[!37]/*/*.png")}
    (tmp_path / "list.txt").write_text("\n".join(both))
    test = by_class(catalog("core50_seq", root, f"data.classes={tmp_path / 'list.txt'}"), "test")
    assert test.keys() == both
    assert all(
        stem[2:7] in (f"03_{name[1:]:0>2}", f"07_{name[1:]:0>2}") for name, stems in test.items() for stem in stems
    )


@pytest.mark.parametrize(
    ("dataset", "folder", "pack"), [("mnist", "MNIST/raw", bytes), ("fashion_mnist", ".", gzip.compress)]
)
def test_idx_files(tmp_path, dataset, folder, pack):
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    images, suffix = (
        np.random.default_rng(0).integers(0, 256, (10, 28, 28), dtype=np.uint8),
        "" if pack is bytes else ".gz",
    )
    for split in ("train", "t10k"):
        last = tmp_path / folder / f"{split}-images-idx3-ubyte{suffix}"
        last.write_bytes(pack(struct.pack(">4i", 2051, 10, 28, 28) + images.tobytes()))
        (tmp_path / folder / f"{split}-labels-idx1-ubyte{suffix}").write_bytes(
            pack(struct.pack(">2i", 2049, 10) + bytes(range(9, -1, -1)))
        )
    found = catalog("folder_seq", tmp_path, f"data.dataset={dataset}")
    [image] = by_class(found, "test")[found.classes[9]]
    assert np.array_equal(image[..., 2], np.pad(images[0], 2))
    last.write_bytes(last.read_bytes()[:-50])
    with pytest.raises(UserError, match=r"t10k-images.*cut short"):
        catalog("folder_seq", tmp_path, f"data.dataset={dataset}")


def test_svhns_label_10_is_the_digit_0(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (32, 32, 3, 10), dtype=np.uint8)
    for split in ("train", "test"):
        scipy.io.savemat(tmp_path / f"{split}_32x32.mat", {"X": images, "y": np.arange(1, 11, dtype=np.uint8)[:, None]})
    assert np.array_equal(
        by_class(catalog("folder_seq", tmp_path, "data.dataset=svhn"), "train")["0"], [images[..., 9]]
    )


def test_mnists_files_are_not_taken_for_fashion_mnists(tmp_path):
    labels = bytes([5, 0, 4, 1, 9, 2, 1, 3, 1, 4, 6, 7, 8])
    for split in ("train", "t10k"):
        (tmp_path / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 13, 2, 2) + bytes(52))
        (tmp_path / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 13) + labels)
    assert len(catalog("folder_seq", tmp_path, "data.dataset=mnist").classes) == 10
    with pytest.raises(UserError, match="holds mnist, not fashion_mnist"):
        catalog("folder_seq", tmp_path, "data.dataset=fashion_mnist")


def test_a_wnid_in_a_comment_is_not_used(tmp_path):
    (tmp_path / "list.txt").write_text(f"{CMC[0]}  # not {CMC[1]}\n#{CMC[2]}\n{CMC[3]}")
    assert listed_wnids(Data(classes=tmp_path / "list.txt")) == [CMC[0], CMC[3]]
