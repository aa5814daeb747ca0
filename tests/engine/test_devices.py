"""A GPU that is there and cannot be used."""

import os
from pathlib import Path

import pytest

from tests.tiny import rehearsed
from ucl_dist.config.schema import Train
from ucl_dist.engine import devices
from ucl_dist.runtime.errors import UserError


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"SIM_DRIVER": "12040"}, "driver is for CUDA 12.4"), ({"SIM_SM": "70"}, "no kernels for the Simulated GPU")],
    ids=["an old driver", "a V100"],
)
def test_train_stops_with_the_cause_and_the_line_to_install(tiny, variables, cause):
    done = rehearsed("run", "ucl-dist", "train", *tiny.arguments("train.device=auto"), **variables)
    assert done.returncode == 2
    assert cause in done.stderr
    assert "pip install" in done.stderr
    assert "/cu126" in done.stderr
    assert len(done.stderr.splitlines()) == 4


@pytest.fixture
def cpu_build_beside_a_gpu(monkeypatch):
    def refuse():
        raise AssertionError("Torch not compiled with CUDA enabled")

    Path("nvidia-smi").write_text(
        '#!/bin/sh\ncase "$1" in --list-gpus) echo "GPU 0: A40";;'
        ' --query*) echo 8.6;; *) echo "CUDA Version: 13.1";; esac'
    )
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.version.cuda", None)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.cuda.init", refuse)


def test_a_cpu_build_does_not_pass_a_gpu_by_unless_told_to(cpu_build_beside_a_gpu, monkeypatch):
    with pytest.raises(UserError, match=r"(?s)is a CPU build.*/cu130"):
        devices.uses_gpu(Train())
    assert not devices.uses_gpu(Train(device="cpu"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not devices.uses_gpu(Train())


@pytest.mark.parametrize(
    ("driver", "capability", "remedy"),
    [
        (13, 70, "cu126"),
        (12, 90, "cu126"),
        (13, 120, "cu130"),
        (12, 120, "driver to one for CUDA 13"),
        (11, 70, "driver to one for CUDA 12"),
        (11, 37, "No release"),
    ],
)
def test_the_remedy_suits_the_driver_and_the_gpu(driver, capability, remedy):
    assert remedy in devices._remedy(driver, capability)
