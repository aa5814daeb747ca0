import logging
import os
import subprocess
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import HealthCheck, settings

from tests.images import write_classes
from tests.pool import Pool
from tests.tiny import Tiny

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("null") and os.environ.get("SIM_NULL") != "1":
            item.add_marker(pytest.mark.skip(reason="runs under `tools/rehearse.py null`"))


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Default folders, such as ./runs, land in the test's own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for name in ("UCL_DIST_DATA", "UCL_DIST_SITE", "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """`real(name)` is that folder of real images."""
    archives = os.environ.get("UCL_DIST_TEST_DATA")
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "real"

    def unpack(name):
        archive = Path(archives or "", f"{name}.tar.gz")
        if not archives or not archive.is_file():
            pytest.skip(f"needs {archive.name} in the folder that UCL_DIST_TEST_DATA names")
        shared.mkdir(exist_ok=True)
        with FileLock(shared / f"{name}.lock"):
            if not (shared / name).exists():
                (shared / name).mkdir()
                subprocess.run(["tar", "-xf", archive, "-C", shared / name], check=True)
        return shared / name / name

    return unpack


@pytest.fixture(scope="session")
def tiny_root(tmp_path_factory):
    """Six classes of 7 training and 3 test images."""
    return write_classes(tmp_path_factory.mktemp("tiny") / "images")


@pytest.fixture
def tiny(tiny_root, tmp_path):
    return Tiny(tiny_root, tmp_path)


@pytest.fixture(scope="session")
def pool():
    """`pool(n)` is n gloo processes that are kept between tests."""
    pools = {}

    def get(size):
        if size not in pools or pools[size].broken:
            pools[size] = Pool(size)
        return pools[size]

    yield get
    for one in pools.values():
        one.close()


@pytest.fixture
def messages(caplog):
    """What the product logs, wherever an earlier test has pointed its logger."""
    logger = logging.getLogger("ucl_dist")
    logger.addHandler(caplog.handler)
    caplog.set_level(logging.INFO, "ucl_dist")
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture
def without_reports(monkeypatch):
    for name in ("write_report", "write_progress"):
        monkeypatch.setattr(f"ucl_dist.reporting.html.{name}", lambda *_: None)
