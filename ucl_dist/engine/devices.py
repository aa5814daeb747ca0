"""Whether this process can use a GPU, how that is set up, and how much memory its device has."""

import gc
import math
import os
import re
import shutil
import subprocess
import warnings

import torch

from ucl_dist.config.schema import Train
from ucl_dist.runtime.causes import first_line
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.limits import host_bytes
from ucl_dist.runtime.sharing import runs_on_gpu, runs_on_host

INSTALL = "pip install --force-reinstall {} --index-url https://download.pytorch.org/whl/{}"
# PyTorch 2.14 is the last release with a build for CUDA 12, which alone has kernels for Maxwell, Pascal and Volta.
INSTALL_FOR_CUDA_12 = INSTALL.format("'torch<2.15' torchvision", "cu126")
INSTALL_FOR_CUDA_13 = INSTALL.format("torch torchvision", "cu130")
OR_CPU = "To use the CPU instead, set train.device=cpu."
CONTEXT_BYTES = 2**30  # what CUDA and NCCL take for themselves
HOST_SHARE = 0.75  # of the host's memory, for tensors. Decoded images and everything else need the rest


def uses_gpu(train: Train) -> bool:
    """A GPU that is there and unusable is an error: on a CPU the run would crawl, and have another precision."""
    if train.device == "cpu":
        return False
    with warnings.catch_warnings(action="ignore"):  # they say less than the errors below
        if torch.cuda.is_available():
            return True
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        problem = None if hidden else _why_unavailable()
        if problem:
            raise UserError(f"{problem}\n{OR_CPU}")
    if train.device == "cuda":
        raise UserError("train.device=cuda, and there is no GPU here.")
    return False


def check_kernels() -> None:
    """Refuse the current GPU if this build of PyTorch has no code for it."""
    with warnings.catch_warnings(action="ignore"):
        major, minor = torch.cuda.get_device_capability()
    own = 10 * major + minor
    built = [re.fullmatch(r"(sm|compute)_(\d+)\w?", name) for name in torch.cuda.get_arch_list()]
    targets = [(match[1], int(match[2])) for match in built if match]
    # A binary serves later GPUs of its own generation, and PTX all later ones.
    if targets and not any(number <= own and (kind == "compute" or number // 10 == major) for kind, number in targets):
        raise UserError(
            f"PyTorch {torch.__version__} has no kernels for the {torch.cuda.get_device_name()}, "
            f"of compute capability {major}.{minor}.\n{_remedy(None, own)}\n{OR_CPU}"
        )


def requirements() -> str:
    """Return what a job's nodes need, which a login node cannot check."""
    if torch.version.hip:
        return f"PyTorch {torch.__version__} needs ROCm."
    if not torch.version.cuda:
        raise UserError(
            f"The job asks for GPUs, and PyTorch {torch.__version__} is a CPU build.\n{_remedy(None, None)}"
        )
    needs = f"PyTorch {torch.__version__} needs a driver for CUDA {torch.version.cuda.partition('.')[0]}"
    if torch.version.cuda.startswith("12."):
        return f"{needs}."
    return f"{needs}, and a GPU no older than a T4. For older ones:\n  {INSTALL_FOR_CUDA_12}"


def _why_unavailable() -> str | None:
    """Return the reason, or None where there is simply no GPU."""
    try:
        torch.cuda.init()
        return None
    except (RuntimeError, AssertionError) as error:
        cause = first_line(error)
    listed = _nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader")
    capability = min((int(a + b) for a, b in re.findall(r"^(\d+)\.(\d)$", listed, re.M)), default=None)
    old = re.search(r"found version (\d+)", cause)
    if old:
        driver = int(old[1])
        return (
            f"The NVIDIA driver is for CUDA {driver // 1000}.{driver % 1000 // 10}, and PyTorch {torch.__version__} "
            f"needs one for CUDA {torch.version.cuda}.\n{_remedy(driver // 1000, capability)}"
        )
    if "GPU 0:" not in _nvidia_smi("--list-gpus"):
        return None
    if torch.version.cuda:
        return f"There is a GPU here, and PyTorch cannot use it: {cause}"
    driver_line = re.search(r"CUDA Version: (\d+)", _nvidia_smi())
    remedy = _remedy(int(driver_line[1]) if driver_line else None, capability)
    return f"There is a GPU here, and PyTorch {torch.__version__} is a CPU build.\n{remedy}"


def _remedy(driver: int | None, capability: int | None) -> str:
    """Advise on the driver's major CUDA version, and a compute capability such as 75, as far as they are known."""
    driver = driver or 13
    capability = capability or 90
    if capability < 50:
        return "No release of PyTorch that ucl-dist works with supports that GPU."
    if driver < 12 or (driver == 12 and capability >= 100):
        return f"Update the driver to one for CUDA {13 if capability >= 75 else 12}."
    line = INSTALL_FOR_CUDA_12 if driver == 12 or capability < 75 else INSTALL_FOR_CUDA_13
    return f"Install a build that suits it:\n  {line}"


def _nvidia_smi(*arguments: str) -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True).stdout


def choose_algorithms(deterministic: bool) -> None:
    """Choose cuDNN's fastest kernels, or only kernels that give the same bits every time."""
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = not deterministic
    torch.backends.cudnn.deterministic = deterministic
    torch.use_deterministic_algorithms(deterministic)


def gpu_share(total: int, runs: int) -> int:
    """Return what the tensors of each of `runs` runs may take of a GPU's `total` bytes.

    Each has a context of its own.
    """
    return total if runs == 1 else max(0, total // runs - CONTEXT_BYTES)


def memory_bytes(device: torch.device) -> int:
    """Return what this process's tensors may take, beyond those that it has.

    A run that shares a GPU is held to its share.
    """
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.type == "cpu":
        return int(HOST_SHARE * host_bytes() / local_ranks / runs_on_host())
    if torch.cuda.memory_allocated():
        gc.collect()  # an earlier run of this process may have left tensors in cycles
    held = torch.cuda.memory_allocated()  # cuBLAS's workspaces are among them, and stay
    free, total = torch.cuda.mem_get_info()
    available = free + torch.cuda.memory_reserved() - held
    if torch.are_deterministic_algorithms_enabled():  # what is free varies, and how a step is cut decides its rounding
        available = total - CONTEXT_BYTES
    if runs_on_gpu() > 1:
        _hold_to_share(total, runs_on_gpu())
    allowed = max(0, min(available, total * torch.cuda.get_per_process_memory_fraction() - held))
    shares_gpu = torch.distributed.is_initialized() and torch.distributed.get_backend() == "gloo"
    ranks_on_gpu = math.ceil(local_ranks / torch.cuda.device_count()) if shares_gpu else 1
    return int(allowed / ranks_on_gpu)


def _hold_to_share(total: int, runs: int) -> None:
    """Otherwise one run's cache, or cuDNN's search for kernels, would take the memory that another needs."""
    share = gpu_share(total, runs)
    if not share:
        raise UserError(
            f"{runs} runs do not fit on a GPU of {total / 2**30:.3g} GiB, since CUDA itself takes about "
            f"{CONTEXT_BYTES / 2**30:.3g} GiB for each.\n"
            "Lower --jobs or --runs-per-gpu: `ucl-dist plan` suggests a number."
        )
    torch.cuda.set_per_process_memory_fraction(min(share / total, torch.cuda.get_per_process_memory_fraction()))
