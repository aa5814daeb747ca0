"""One layout to a file. Each turns `data.root` into a catalog, and names itself in its own DATASETS."""

from functools import cache

from ucl_dist.config.schema import Data
from ucl_dist.data.sources.catalog import Catalog, Layout
from ucl_dist.data.sources.download import MissingDataError, download
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.tables import modules_in


@cache
def built_in() -> dict[str, Layout]:
    return {
        name: layout for module in modules_in(__name__) for name, layout in vars(module).get("DATASETS", {}).items()
    }


def read_catalog(data: Data) -> Catalog:
    try:
        return _read(data)
    except MissingDataError:
        if not data.download:
            raise
    download(data)
    return _read(data)


def _read(data: Data) -> Catalog:
    layout: Layout = data._layout or built_in()[data.dataset]
    if "data.root" in layout.reads and not data.source.is_dir():
        if data.source.exists():
            raise UserError(f"data.root names a folder, and {data.source} is a file. Name the folder it is in.")
        raise MissingDataError(data)
    return layout.read(data)
