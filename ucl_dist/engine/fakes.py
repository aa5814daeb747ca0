"""The engine's parts for a dry run: the same code, without a device, other ranks or pixels."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ucl_dist.config import Config
from ucl_dist.config.views import Views
from ucl_dist.data.views.pixels import Pixels
from ucl_dist.data.views.render import chunk_length
from ucl_dist.engine.cropping import Cropper
from ucl_dist.engine.memory import Memory
from ucl_dist.engine.ranks import DTYPES, Ranks
from ucl_dist.engine.step import Step

T = TypeVar("T")

WORKSPACE_BYTES = 32  # for each pixel of a crop that is being resized: a few RGB copies in fp32


class _AsOnAGpu(TorchFunctionMode):
    """A GPU's autocast takes these layers in fp32, where a CPU's leaves them as they are. That costs memory."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.layer_norm, F.group_norm, F.softmax, Tensor.softmax) and torch.is_autocast_enabled("cpu"):
            args = args[0].float(), *args[1:]
        return func(*args, **(kwargs or {}))


class ImaginedRanks(Ranks):
    """The first of `size` ranks, which has the most rows. The CPU stands for its device."""

    def __init__(self, precision: str, size: int, device_type: str) -> None:
        self._is_gpu = device_type == "cuda"
        self.rank = 0
        self.size = size
        self.device = torch.device("cpu")
        self.precision = precision
        self.compute_dtype = DTYPES[precision]
        self.dtype = torch.promote_types(self.compute_dtype, torch.float32)
        self.accelerator = SimpleNamespace(scaler=None, backward=Tensor.backward, free_memory=lambda: None)

    @contextmanager
    def autocast(self, enabled: bool = True) -> Iterator[None]:
        with super().autocast(enabled), _AsOnAGpu() if self._is_gpu else nullcontext():
            yield

    def on_main(self, work: Callable[[], T]) -> T:
        return work()

    def prepare(self, model: nn.Module) -> nn.Module:
        return model

    def sum_(self, tensor: Tensor) -> Tensor:
        return tensor

    def from_main(self, tensor: Tensor) -> Tensor:
        return tensor

    def gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        return torch.cat([rows, rows.new_empty(sum(counts) - len(rows), *rows.shape[1:])])


class ImaginedPixels(Pixels):
    def __init__(self) -> None:
        pass

    def prefetch(self, ids: np.ndarray) -> None:
        pass

    def hold(self, ids: np.ndarray) -> None:
        pass


class ImaginedCropper(Cropper):
    """For images of up to `largest` pixels."""

    def __init__(self, config: Config, at_once: int | None, device_type: str, largest: int) -> None:
        super().__init__(config, ImaginedPixels(), torch.device("cpu"), at_once)
        self._device_type = device_type
        self._largest = largest

    def render(self, ids: np.ndarray, draws: np.ndarray, views: Views, dtype: torch.dtype, size: int) -> Tensor:
        box = min(1, views.area[1] * math.sqrt(views.ratio[1] / views.ratio[0])) * self._largest
        crops = torch.empty(len(ids), size, size, 3, dtype=dtype)
        together = min(len(ids), self._at_once or len(ids))
        if self._device_type == "cuda":  # the kernels hold the crops in fp32, and again at their boxes' width
            workspace = together * 12 * size * (size + max(size, round(math.sqrt(2 * box))))
        else:
            pixels = max(size**2, round(box))
            workspace = chunk_length(self._device_type, pixels, together) * pixels * WORKSPACE_BYTES
        torch.empty(workspace, dtype=torch.uint8)  # for the peak
        return crops.permute(0, 3, 1, 2)


class ImaginedMemory(Memory):
    """Every policy keeps as many images, so this one keeps the newest."""

    def prune(self, step: Step) -> None:
        self.keep(self.newest())

    def fill(self, count: int) -> None:
        """Fill it with images of no task, each with a copy of what is stored for the first."""
        if self.policy:
            self.arrive(np.zeros(1, np.int64), None)
            self.keep(np.zeros(count, np.int64))
