"""Finding images, classes and splits in folders as people keep them."""

import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ucl_dist.runtime.errors import UserError, listing

log = logging.getLogger(__name__)

MAX_IMAGES = 20_000_000  # above ImageNet-21K
# HEIC and JPEG XL cannot be decoded. They count as images so that they are reported, not passed over.
EXTENSIONS = re.compile(r"\.(jpe?g?|jfif|mpo|a?png|webp|tiff?|bmp|gif|p[bgpn]m|avif|jp2|hei[cf]|jxl)$", re.I)
# Added by operating systems, file servers and archivers. Hidden names are left out as well.
SYSTEM_FOLDERS = frozenset(
    {
        "__macosx",
        "__pycache__",
        "@eadir",
        "@recycle",
        "@recently-snapshot",
        "@__thumb",
        "#recycle",
        "#snapshot",
        "~snapshot",
        "$recycle.bin",
        "recycler",
        "system volume information",
        "lost+found",
        "network trash folder",
        "temporary items",
    }
)
TRAIN = ("train", "training")
VALIDATION = ("val", "valid", "validation")
TEST = ("test", "testing")

_DIGITS = re.compile(r"\d+")


def natural(name: str) -> tuple[str, str]:
    """Return a sort key under which `frame2` comes before `frame10`, on every file system."""
    name = unicodedata.normalize("NFC", name)
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), name), name


def entries(folder: Path | str) -> tuple[dict[str, Path], list[str]]:
    """Return a folder's own subfolders by name, in order, and the names of its own images."""
    folders = {}
    images = []
    for entry in visible(folder):
        if entry.is_dir():
            name = unicodedata.normalize("NFC", entry.name)
            if name in folders:
                raise UserError(f"{folder} holds two folders named '{name}'. Merge them.")
            folders[name] = Path(entry.path)
        elif EXTENSIONS.search(entry.name):
            images.append(entry.name)
            check_count(len(images), folder)
        elif entry.is_symlink() and not Path(entry.path).exists():
            raise UserError(f"{entry.path} is a broken link, and may stand for images. Mend or remove it.")
    return {name: folders[name] for name in sorted(folders, key=natural)}, images


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in SYSTEM_FOLDERS


def visible(folder: Path | str) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listed:
            for entry in listed:
                if not is_hidden(entry.name) and not (entry.is_dir() and _is_ours(Path(entry.path))):
                    yield entry
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from error


def _is_ours(folder: Path) -> bool:
    """Runs and shards land inside the dataset when someone works from there."""
    if folder.name in ("runs", "shards") and any(folder.glob("*/.lock")):
        return True
    return (folder / ".lock").exists() and any((folder / name).exists() for name in ("run.json", "manifest.json"))


def subfolders(folder: Path) -> dict[str, Path]:
    return entries(folder)[0]


def images_in(folder: Path) -> list[str]:
    """Return every image below `folder`, in `name_order`."""
    found: list[str] = []
    for parent, names in _walk(folder, set()):
        found += [f"{parent}{os.sep}{name}" for name in names]
        check_count(len(found), folder)
    return [found[place] for place in name_order(found)]


def name_order(paths: list[str]) -> list[int]:
    """Order files by name or, where nested folders repeat a name, by folder and name."""
    split = [path.rpartition(os.sep) for path in paths]
    stems = [name.rpartition(".")[0] for _, _, name in split]
    if len(set(stems)) == len(stems):
        return sorted(range(len(paths)), key=lambda i: natural(stems[i]))
    return sorted(
        range(len(paths)), key=lambda i: (natural(split[i][0]), natural(stems[i]), split[i][2].lower(), split[i][2])
    )


def _walk(folder: Path, seen: set[Path]) -> Iterator[tuple[Path, list[str]]]:
    # A link may lead back up, or to a folder that has been listed already.
    real = folder.resolve()
    if real not in seen:
        seen.add(real)
        folders, images = entries(folder)
        yield folder, images
        for child in folders.values():
            if child.resolve() not in (real, *real.parents):
                yield from _walk(child, seen)


def check_count(count: int, folder: Path | str) -> None:
    if count > MAX_IMAGES:
        raise UserError(f"{folder} holds more than the limit of {MAX_IMAGES:,} images.")


def class_images(split: Path, only: Iterable[str] | None = None) -> dict[str, list[str]]:
    """Return the images of each folder in `split`, or of those named in `only`."""
    folders, loose = entries(split)
    if not folders:
        found = "images, but no folders" if loose else "no images"
        raise UserError(f"{split} holds {found}. Put each class's images in a folder of its own.")
    if loose:
        log.warning("Left out %s: in %s, but in none of its folders.", listing(sorted(loose)), split)
    names = list(folders if only is None else only)
    missing = [name for name in names if name not in folders]
    if missing:
        raise UserError(f"{split} has no folder for the class {listing(missing)}.")
    classes = {}
    count = 0
    for name in names:
        classes[name] = images_in(folders[name])
        count += len(classes[name])
        check_count(count, split)
    empty = [folders[name] for name in names if not classes[name]]
    if empty:
        raise UserError(f"There are no images in {listing(empty)}. Fill or remove each empty folder.")
    return classes


def split_folder(root: Path, names: Iterable[str]) -> Path | None:
    """Return the subfolder that goes by one of `names`, in any case."""
    found = [path for name, path in subfolders(root).items() if name.lower() in names]
    if len(found) > 1:
        raise UserError(f"{listing(found)} name the same split. Keep one.")
    return found[0] if found else None


def locate(root: Path, is_it: Callable[[Path], object], hint: str) -> Path | None:
    """`root` or the folder below it that `is_it`, past folders that hold just one or match `hint`."""
    for _ in range(6):
        if is_it(root):
            return root
        children = list(subfolders(root).values())
        if len(children) > 1:
            children = [path for path in children if re.fullmatch(hint, re.sub(r"[\W_]", "", path.name.lower()))]
        if len(children) > 1:
            raise UserError(f"{root} holds several datasets: {listing(children)}. Point data.root at one.")
        if not children:
            break
        root = children[0]
    return None
