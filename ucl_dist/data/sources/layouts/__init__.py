"""One layout to a file. Each turns `data.root` into a catalog, and names itself in its own DATASETS."""

from functools import cache

from ucl_dist.config.data import Data
from ucl_dist.data.sources.catalog import Catalog, Layout
from ucl_dist.data.sources.download import MissingDataError, download
from ucl_dist.data.sources.inventory import is_there
from ucl_dist.runtime.discovery import modules_in
from ucl_dist.runtime.errors import UserError


@cache
def built_in() -> dict[str, Layout]:
    return {
        name: layout for module in modules_in(__name__) for name, layout in vars(module).get("DATASETS", {}).items()
    }


def layout_of(data: Data) -> Layout:
    return data._layout or built_in()[data.dataset]


def read_catalog(data: Data) -> Catalog:
    try:
        return _read(data)
    except MissingDataError:
        if not data.download:
            raise
    download(data)
    return _read(data)


def _read(data: Data) -> Catalog:
    layout = layout_of(data)
    is_needed = "data.root" in layout.reads and (data._past is None or data._past.may_grow)
    if is_needed and not is_there(data.source):
        raise MissingDataError(data)
    if is_needed and not data.source.is_dir() and not layout.reads_files:
        raise UserError(f"data.root names a folder, and {data.source} is a file. Name the folder it is in.")
    data = data.model_copy()
    data._layout = layout
    return layout.read(data)
