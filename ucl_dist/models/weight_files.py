"""Files of weights as people have them: which file of a folder to read, and its tensors. No code in one is run."""

import _compat_pickle
import json
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch
from torch import Tensor

from ucl_dist.runtime.errors import UserError, listing
from ucl_dist.runtime.storage import digest, file_digest, read_text

State = dict[str, Tensor]
WRAPPERS = ("module", "_orig_mod")  # of DDP and of torch.compile
INDEX = ".index.json"  # which lists the shards of one model
# A folder's weights are the first of these that it has. An export has a copy of ours in transformers' layout.
PREFERRED = (
    *("backbone.safetensors", f"*.safetensors{INDEX}", "model.safetensors", "open_clip_model.safetensors"),
    *("*.safetensors", f"*.bin{INDEX}", "*pytorch_model.bin"),
)
BY_FIRST_BYTES = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
    b"<": "a web page, saved in the place of the download",
    b"\x89HDF": "Keras' or TensorFlow's weights. Convert them to PyTorch's",
}
BY_MEMBER = {
    "constants.pkl": "a TorchScript archive, which holds code. If you trust it, load it and save its `state_dict()`",
    ".npy": "NumPy's arrays, as JAX saves them. Convert them to a PyTorch state dict",
}
PICKLES_OF_THE_OLD_FORMAT = 4  # a magic number, a version, the machine's description, and the checkpoint


def weights_in(folder: Path) -> Path:
    """Return the folder's one file of weights, or the index of its shards."""
    files = next(filter(None, (sorted(folder.glob(pattern)) for pattern in PREFERRED)), [])
    if len(files) != 1:
        names = sorted(path.name for path in files or folder.iterdir())
        raise UserError(
            f"{folder} is no run or export, and does not have the weights of one model. It has: {listing(names)}.\n"
            "Name a file in model.weights."
        )
    return files[0]


def read_record(path: Path) -> dict[str, Any]:
    """Read a JSON file that another library keeps beside weights. A missing one is empty."""
    try:
        return dict(json.loads(read_text(path))) if path.is_file() else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path}, which describes the weights, is not valid JSON.") from error


def record_beside(file: Path, name: str) -> dict[str, Any]:
    """Read a record that belongs to this file. A file of any other name may lie beside another model's records."""
    is_the_folders = file.name.partition(".")[0] in ("backbone", "model", "pytorch_model")
    return read_record(file.with_name(name)) if is_the_folders or file.name.startswith("open_clip_") else {}


def shards_of(file: Path) -> list[Path]:
    """Return the files that an index lists. Any other file is its own only shard."""
    if not file.name.endswith(INDEX):
        return [file]
    places = read_record(file).get("weight_map")
    if not places or not isinstance(places, dict):
        raise UserError(f"{file} lists no shards.")
    names = sorted(set(map(str, places.values())))
    absent = [name for name in names if Path(name).name != name or not file.with_name(name).is_file()]
    if absent:
        raise UserError(f"{file} lists shards that are not beside it: {listing(absent)}.")
    return [file.with_name(name) for name in names]


def checksum_of(file: Path) -> str:
    digests = [file_digest(shard) for shard in shards_of(file)]
    return digests[0] if len(digests) == 1 else digest(digests)


def read_tensors(file: Path) -> State:
    """Return every tensor in the file or its shards, under its dotted path."""
    return {key: tensor for shard in shards_of(file) for key, tensor in _flattened(_loaded(shard))}


def _flattened(value: object, path: tuple[str, ...] = (), within: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield ".".join(name for name in path if name not in WRAPPERS), value
    elif isinstance(value, Mapping) and id(value) not in within:
        for key, inner in value.items():
            yield from _flattened(inner, (*path, *str(key).split(".")), (*within, id(value)))


def _loaded(path: Path) -> object:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_stand_ins(path)):
            return torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # the unpickler fails in many ways, and its messages advise running the code
        raise _refusal(path) from error


def _refusal(path: Path) -> UserError:
    with path.open("rb") as file:
        start = file.read(64).lstrip()
    kinds = [kind for mark, kind in BY_FIRST_BYTES.items() if start.startswith(mark)]
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            kinds += [kind for end, kind in BY_MEMBER.items() if any(n.endswith(end) for n in archive.namelist())]
    if kinds:
        return UserError(f"{path} seems to be {kinds[0]}.")
    return UserError(
        f"{path} is damaged, or is neither safetensors nor a state dict that loads without running code.\n"
        "Save the network's `state_dict()` alone."
    )


class _Inert:
    """Stands for any class or function that a checkpoint names, such as those of its run's arguments."""

    container: type | None = None  # what the checkpoint fills its instances as

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass

    def __setitem__(self, *_: object) -> None:
        type(self).container = OrderedDict

    def extend(self, _: object) -> None:
        type(self).container = list


class _Survey(pickle.Unpickler):
    """Finds the names in a pickle, and which of them are containers. It imports and calls none of them."""

    def __init__(self, file: IO[bytes], named: dict[str, type[_Inert]]) -> None:
        super().__init__(file, encoding="latin1")
        self._named = named

    def find_class(self, module: str, name: str) -> type:
        renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name  # torch.save writes Python 2's names
        path = ".".join(_compat_pickle.NAME_MAPPING.get((module, name), renamed))
        return self._named.setdefault(path, type("Inert", (_Inert,), {}))

    def persistent_load(self, _: object) -> None:
        return None


def _stand_ins(path: Path) -> list[Any]:
    """Pair each name in a checkpoint with a harmless class. PyTorch prefers its own for the names that it trusts."""
    named: dict[str, type[_Inert]] = {}
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            [member] = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            with archive.open(member) as content:
                _Survey(content, named).load()
    else:
        with path.open("rb") as file:
            for _ in range(PICKLES_OF_THE_OLD_FORMAT):
                _Survey(file, named).load()
    return [(_making(kind.container) if kind.container else _Inert, name) for name, kind in named.items()]


def _making(container: type) -> type:
    return type("Container", (), {"__new__": lambda *_: container()})
