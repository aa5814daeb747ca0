"""Everything under a path that the user named: each file is an image, a table, known clutter, or in the account."""

import io
import json
import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from braceexpand import braceexpand
from PIL import Image

from ucl_dist.data.sources.account import Account
from ucl_dist.data.sources.decode import FORMATS
from ucl_dist.data.sources.folders import EXTENSIONS, is_hidden, natural, visible
from ucl_dist.data.sources.items import Packed, contents
from ucl_dist.data.sources.packs import COLUMNAR, PACKS, Columns, DamagedPackError, members
from ucl_dist.data.sources.rows import ROLES, Cells, PackName, Row, cells_of, is_kept, text_of
from ucl_dist.data.sources.tables import TABLES, Table
from ucl_dist.runtime.errors import UserError, listing

log = logging.getLogger(__name__)

AT_ONCE = 200_000  # a folder's files are taken this many at a time, so that memory is bounded
CLUTTER = re.compile(
    r"thumbs\.db|desktop\.ini|(readme|licen[cs]e|citation|changelog|notice|copying)(\.(md|txt|rst|cff))?|~\$.*"
    r"|(dataset_infos?|dataset_dict|state|\d+_stats)\.json|cache-.*\.arrow|_success|_(common_)?metadata"
    r"|sample_?submission.*|.*\.(lock|crc|md5|sha256)",
    re.I,
)
HOLDS_IMAGES = re.compile(
    r"\.(7z|rar|zst|z01|h5|hdf5?|tfrecords?(-.*)?|mdb|rec|beton|lance|mp4|mov|avi|mkv|webm|dcm|nii(\.gz)?|svs|exr"
    r"|dng|cr[23]|nef|arw|raf|orf|rw2|psd|tga)$",
    re.I,
)
HOLDS_LABELS = re.compile(r"\.(json|xml|xlsx?|ods|mat|(csv|tsv|jsonl?)\.gz)$", re.I)
KNOWN = re.compile(r"\.(md|html?|pdf|ya?ml|py|ipynb|sh|log|np[yz]|pt|part|partial|tmp|crdownload|bak)$", re.I)
SIDECARS = ("json", "cls", "class", *ROLES)

Folders = tuple[str, ...]


def expanded(source: Path) -> list[Path]:
    """Return the paths that a pattern such as `shard-{000..099}.tar` stands for."""
    with suppress(ValueError):  # braces that are not balanced are part of a name
        if not source.exists():
            return [Path(path) for path in braceexpand(str(source), escape=False)]
    return [source]


def is_there(source: Path) -> bool:
    return any(path.exists() for path in expanded(source))


class Inventory:
    """One walk over folders, archives and columnar files alike."""

    def __init__(self, account: Account, in_order: bool = False, may_be_arriving: bool = False) -> None:
        """With `in_order`, the images will be read once and as they come, and nothing about them is wanted."""
        self.account = account
        self.tables: list[Table] = []
        self.readmes: list[tuple[Folders, str]] = []
        self.empty: list[Folders] = []  # folders in which there is nothing at all
        self.opens_packs = True
        self.is_strict = True  # whether to stop at a file that may hold images, in a form that is not read
        self._in_order = in_order
        self._may_be_arriving = may_be_arriving
        self._seen: dict[str, Folders] = {}  # by real path

    def rows(self) -> Iterator[Row]:
        paths = expanded(self.account.source)
        absent = [path.name for path in paths if not path.exists()]
        if absent and not self._may_be_arriving:
            raise UserError(f"{self.account.source} stands for {listing(absent)}, which is not there.")
        self.account.pass_over("not there", absent)
        if len(paths) == 1 and paths[0].is_dir():
            yield from self._folder(str(paths[0]), ())
            return
        top = Path(os.path.commonpath([path.parent for path in paths]))
        for path in filter(Path.exists, paths):
            folders = path.parent.relative_to(top).parts
            if path.is_dir():
                yield from self._folder(str(path), (*folders, path.name))
            else:
                yield from self._files(folders, {path.name: str(path)}, set())

    def _folder(self, path: str, folders: Folders) -> Iterator[Row]:
        real = os.path.realpath(path)
        self._seen[real] = folders
        children: dict[str, str] = {}
        entries = visible(path)
        has_images = False
        while some := list(islice(entries, AT_ONCE)):
            files = {}
            for entry in some:
                if self.account.keys.ignore and self.account.ignores((*folders, entry.name)):
                    continue
                if not entry.is_dir():
                    files[entry.name] = entry.path
                elif children.setdefault(unicodedata.normalize("NFC", entry.name), entry.path) != entry.path:
                    raise UserError(f"{path} holds two folders named '{entry.name}'. Merge them.")
            has_images = has_images or not all(map(CLUTTER.fullmatch, files))
            yield from self._files(folders, files, set(children))
        if not has_images and not children:
            self.empty.append(folders)
        for name in sorted(children, key=natural):
            target = os.path.realpath(children[name])
            # Two splits or classes may share a folder. Within one of them, it counts once.
            if f"{real}/".startswith(f"{target}/") or (folders and self._seen.get(target, ())[:1] == folders[:1]):
                self.account.pass_over("links to folders that are read already", ["/".join([*folders, name])])
            else:
                yield from self._folder(children[name], (*folders, name))

    def _files(self, folders: Folders, files: dict[str, str], beside: set[str], in_tar: bool = False) -> Iterator[Row]:
        """`files` holds the item of each name in one folder, and `beside` the names of the folders there."""
        images = {name: item for name, item in files.items() if EXTENSIONS.search(name)}
        others = {name: item for name, item in files.items() if name not in images}
        images = self._of_samples(folders, images) if in_tar else images
        described = self._sidecars(images, others, in_tar) if others else {}
        packs = []
        for name in sorted(others, key=natural):
            if CLUTTER.fullmatch(name):
                self.readmes += [(folders, others[name])] if name.lower() == "readme.md" else []
            elif PACKS.search(name) and not isinstance(others[name], Packed):
                packs.append(name)
            elif self._is_image(folders, name, others[name]):
                images[name] = others[name]
        for name in sorted(images, key=natural) if self._in_order else images:
            item = images[name]
            yield Row(
                item, item[len(item.file) + 1 :] if isinstance(item, Packed) else item, folders, described.get(name)
            )
        for name in packs if self.opens_packs else []:
            stem = PACKS.sub("", name)
            is_table_of_tar = name.endswith(".parquet") and f"{stem}.tar" in files  # as img2dataset writes them
            if is_table_of_tar or (stem in beside and (stem.isdecimal() or not name.endswith(COLUMNAR))):
                self.account.pass_over("beside a folder or a tar of the same name", ["/".join([*folders, name])])
                continue
            try:
                yield from self._pack(folders, Path(files[name]))
            except DamagedPackError as error:
                if not self._may_be_arriving:
                    raise
                log.warning("%s It is left out until it is whole.", error)

    def _pack(self, folders: Folders, file: Path) -> Iterator[Row]:
        within = (*folders, PackName(PACKS.sub("", file.name)))
        if file.suffix.lower() in COLUMNAR:
            columns = Columns(file, self.account)
            if columns.images:
                yield from columns.rows(within, self._in_order)
            else:
                self.tables.append(Table(folders, file.name, str(file)))
            return
        listed = members(file)
        by_folder: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for path, item in listed:
            folder, _, name = path.rpartition("/")
            if not is_hidden(name) and by_folder[folder].setdefault(name, item) is not item:
                raise UserError(f"{file} has two members named {path}. Write it again with a name for each.")
        rows: list[Row] = []
        for folder, files in by_folder.items():
            names = [unicodedata.normalize("NFC", name) for name in folder.split("/") if name not in ("", ".")]
            if any(map(is_hidden, names)):
                continue
            if self.account.keys.ignore:
                files = {n: item for n, item in files.items() if not self.account.ignores_any((*within, *names, n))}
            rows += self._files((*within, *names), files, set(), in_tar=file.suffix.lower() != ".zip")
        places = {item: place for place, (_, item) in enumerate(listed)}
        yield from sorted(rows, key=lambda row: places[row.item])

    def _of_samples(self, folders: Folders, images: dict[str, str]) -> dict[str, str]:
        """In WebDataset, members whose names agree up to their first dot are one sample, which has one image."""
        samples = defaultdict(list)
        for name in images:
            key, _, ending = name.partition(".")
            if not re.search(r"\d{2}.*\.|^\d+\.", ending):  # as in cat.12.jpg, which is a name of its own
                samples[key].append(ending)
        images = dict(images)
        for key, endings in samples.items():
            chosen = [ending for ending in endings if ending == self.account.keys.path]
            chosen = chosen or [ending for ending in endings if "." not in ending] or endings
            if len(chosen) > 1:
                choices = [(f"To take .{ending}", self.account.key("path", ending)) for ending in endings]
                raise self.account.stop(f"the sample {'/'.join([*folders, key])} has several images.", *choices)
            for name in (f"{key}.{ending}" for ending in endings if ending not in chosen):
                self.account.pass_over("further images of a sample", ["/".join([*folders, name])])
                del images[name]
        return images

    def _sidecars(self, images: dict[str, str], others: dict[str, str], in_tar: bool) -> dict[str, Cells]:
        """Return what the files that are named after each image say of it, and take those out of `others`."""
        owners = {name.partition(".")[0]: name for name in images} if in_tar else {}
        owners.update((name.rpartition(".")[0], name) for name in images)
        described: defaultdict[str, Cells] = defaultdict(dict)
        for name in list(others):
            stem, _, ending = name.rpartition(".")
            ending = ending.lower()
            if stem not in owners or PACKS.search(name):
                continue
            item = others.pop(name)
            is_column = ending in SIDECARS or ending == self.account.keys.label or (in_tar and ending in ("txt", "id"))
            if not is_column or self._in_order:
                self.account.pass_over(f".{ending} files beside images", [name])
                continue
            try:
                content = contents(item)
                record = json.loads(content) if ending == "json" else text_of(content.decode())
            except (OSError, ValueError, RecursionError) as error:
                remedy = ("To do without such files", self.account.ignoring([f"*.{ending}"], anywhere=True))
                raise self.account.stop(f"{item} cannot be read: {error}.", remedy) from error
            cells = cells_of(record if isinstance(record, dict) else {ending: record})
            described[owners[stem]].update((c, value) for c, value in cells.items() if is_kept(c, self.account))
        return described

    def _is_image(self, folders: Folders, name: str, item: str) -> bool:
        """Tell by its content whether a file with an unusual name is one, and account for it if it is not."""
        path = "/".join([*folders, name])
        if TABLES.search(name):
            self.tables.append(Table(folders, name, item))
            return False
        if (HOLDS_IMAGES.search(name) or PACKS.search(name)) and self.is_strict:
            raise self.account.stop(
                f"{path} may hold images, in a form that is not read. Unpack or convert it.",
                ("To leave such files out", self.account.ignoring([f"*{Path(name).suffix}"], anywhere=True)),
            )
        if HOLDS_LABELS.search(name):
            self.account.unread.append(path)
        elif not isinstance(item, Packed) and not Path(item).exists():
            raise UserError(f"{item} is a broken link, and may stand for images. Mend or remove it.")
        elif not KNOWN.search(name) and (isinstance(item, Packed) or Path(item).is_file()):
            with suppress(Exception), Image.open(_opened(item), formats=FORMATS):
                return True
        self.account.pass_over("files that are no images", [path])
        return False


def _opened(item: str) -> str | io.BytesIO:
    return io.BytesIO(item.read()) if isinstance(item, Packed) else item
