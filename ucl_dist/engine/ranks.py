"""The processes of a run, set up by Accelerate, and every collective that they call."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import partial, reduce
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, AutocastKwargs, DistributedDataParallelKwargs, GradScalerKwargs
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import check_cuda_p2p_ib_support
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.parallel import DistributedDataParallel

from ucl_dist.config.schema import Train
from ucl_dist.engine import devices
from ucl_dist.engine.graphs.recording import between_graphs
from ucl_dist.runtime.console import watchdog
from ucl_dist.runtime.errors import RunError, UserError
from ucl_dist.runtime.limits import cores
from ucl_dist.runtime.network import choose_interface

T = TypeVar("T")

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64}
MOST_RANKS_IN_BF16 = 8  # a sum in bf16 is out by up to 0.4% over 8 ranks, and 3% over 64
_hosts: Any = None  # a gloo group, for what goes between hosts and must not wait for a GPU


class Ranks:
    """This process's place in a run: its rank, its device and its precision, and the collectives between ranks.

    It knows nothing of images or methods. No other class calls `torch.distributed`.
    """

    def __init__(self, train: Train) -> None:
        gpu = devices.uses_gpu(train)
        expected = int(os.environ.get("WORLD_SIZE", 1))
        self._timeout = timedelta(minutes=train.timeout_minutes)
        backend = _take_gpu(train) if gpu else "gloo"
        if expected > 1:
            _join(backend, self._timeout)
        else:
            os.environ.pop("LOCAL_RANK", None)  # a job of one task has it, and Accelerate would start NCCL and DDP
        self.size = expected
        # On a mixed partition all take the oldest GPU's precision: scaled and unscaled gradients must never meet.
        [lacks_bf16] = self.all_max([int(not (gpu and torch.cuda.is_bf16_supported(including_emulation=False)))])
        self.precision = train.resolved_precision(gpu, has_bf16=not lacks_bf16)
        self.compute_dtype = DTYPES[self.precision]
        self.dtype = torch.promote_types(self.compute_dtype, torch.float32)  # of weights, features and losses

        # Accelerate's state is one for each process, and a process may do several runs. It has no public
        # way to start afresh, so pyproject.toml keeps to the major version that has these.
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        os.environ.pop("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", None)  # it would override ours, and scale the loss
        self.accelerator = Accelerator(
            cpu=not gpu,
            mixed_precision=self.precision if self.compute_dtype != self.dtype else "no",
            dynamo_backend="no",
            kwargs_handlers=[
                DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True),
                # A cached cast from a pass without gradients would be reused by a pass with them.
                AutocastKwargs(cache_enabled=False),
                # A stream is seen once: start low, so that few of its first steps overflow.
                GradScalerKwargs(init_scale=1024.0, growth_interval=200),
            ],
        )
        self.rank = self.accelerator.process_index
        self.size = self.accelerator.num_processes
        self.device = torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")
        if self.size != expected:
            raise RunError(f"WORLD_SIZE is {expected}, and Accelerate found {self.size} processes.")

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def autocast(self, enabled: bool = True) -> AbstractContextManager[Any]:
        """This is not Accelerate's, which empties and refills the environment under NCCL's threads."""
        if self.compute_dtype == self.dtype or not enabled:
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, self.compute_dtype, cache_enabled=False)

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on the main rank, however long it takes, and give all ranks its result or its message."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [False, None, None]  # whether it is done, its result and its error
        if self.is_main:
            try:
                with self._saying_busy():
                    outcome = [True, work(), None]
            except RunError as error:
                outcome = [True, None, (UserError if isinstance(error, UserError) else RunError)(str(error))]
            dist.broadcast_object_list(outcome, 0, group=_hosts)
        else:
            with watchdog(lambda: f"rank {self.rank} waits for work that rank 0 does alone."):
                while not outcome[0]:
                    dist.broadcast_object_list(outcome, 0, group=_hosts)
        _, result, failure = outcome
        if failure is not None:
            raise failure
        return result

    @contextmanager
    def _saying_busy(self) -> Iterator[None]:
        """So the others can wait for hours of work, and still give up on a main rank that has frozen."""
        done = threading.Event()

        def repeat() -> None:
            while not done.wait(self._timeout.total_seconds() / 4):
                dist.broadcast_object_list([False, None, None], 0, group=_hosts)

        thread = threading.Thread(target=repeat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def all_max(self, values: Sequence[int]) -> list[int]:
        """Return the maximum of each value over the ranks. It goes between hosts, and never waits for a GPU."""
        if self.size == 1:
            return list(values)
        flags = torch.tensor(values)
        dist.all_reduce(flags, dist.ReduceOp.MAX, group=_hosts)
        return flags.tolist()

    def prepare(self, model: nn.Module) -> nn.Module:
        """Put a model under DDP and mixed precision."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # Accelerate's to change
            prepared = self.accelerator.prepare_model(model)
        if not isinstance(prepared, DistributedDataParallel):
            return prepared
        if self.device.type == "cpu" or torch.are_deterministic_algorithms_enabled():
            prepared.register_comm_hook(None, _mean_in_rank_order)
        elif self.precision == "bf16" and self.size <= MOST_RANKS_IN_BF16:
            prepared.register_comm_hook(None, _mean_in_bf16)
        return prepared

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            between_graphs(partial(dist.all_reduce, tensor))
        return tensor

    def sum_in_turn(self, tensor: Tensor, turn: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """`sum_`, for code that may be compiled: there each sum takes the `turn` that the last one returned.

        Ranks with different numbers of rows compile different graphs. Without that chain, they might put two
        independent sums in different orders, and add up one layer's numbers with another's.
        """
        return (self.sum_(tensor), None) if turn is None else _sum_in_turn(tensor, turn)

    def from_main(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            tensor = tensor.contiguous()
            dist.broadcast(tensor, 0)
        return tensor

    def gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """Return all ranks' rows, of which rank r has `counts[r]`. Gradients flow back to their owner."""
        return rows if self.size == 1 else _Gather.apply(rows, list(counts), self.rank)

    def fan_out(self, whole: Tensor) -> Tensor:
        """Let each rank go on with a part of a tensor that all have. All get its whole gradient."""
        return _FanOut.apply(whole, self)


@torch.library.custom_op("ucl_dist::sum_in_turn", mutates_args=())
def _sum_in_turn(tensor: Tensor, turn: Tensor) -> tuple[Tensor, Tensor]:
    """As an operator, the collective stays inside the graph."""
    total = tensor.clone(memory_format=torch.contiguous_format)
    between_graphs(partial(dist.all_reduce, total))
    return total, torch.empty_like(turn)


_sum_in_turn.register_fake(lambda tensor, turn: (tensor.new_empty(tensor.shape), torch.empty_like(turn)))


def _mean_in_bf16(_: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Send half the bytes. Under bf16, most of each rank's gradients have been rounded to it already."""
    gradients = bucket.buffer()
    rounded = torch.empty_like(gradients, dtype=torch.bfloat16)
    torch.div(gradients, dist.get_world_size(), out=rounded)
    summed = dist.all_reduce(rounded, async_op=True).get_future()
    return summed.then(lambda done: gradients.copy_(done.value()[0]))


def _mean_in_rank_order(_: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A ring adds each element in an order that depends on its place, and DDP moves gradients to other places
    after its first step. A resumed run would then round differently from an unbroken one."""
    gradients = bucket.buffer()
    pieces = [torch.empty_like(gradients) for _ in range(dist.get_world_size())]
    gathered = dist.all_gather(pieces, gradients, async_op=True).get_future()
    return gathered.then(lambda done: (done.wait(), reduce(Tensor.add_, pieces).div_(len(pieces)))[1])


def _all_gather(whole: Tensor, own: Tensor) -> None:
    """Gather into one tensor, since NCCL copies into a list rank by rank. PyTorch 2.11 has only the longer name."""
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(whole, own)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: list[int], rank: int) -> Tensor:
        ctx.counts = counts
        ctx.rank = rank
        padded = rows.contiguous()
        if len(rows) < max(counts):
            padded = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])])
        pieces = padded.new_empty(len(counts), *padded.shape)
        between_graphs(partial(_all_gather, pieces.flatten(0, 1), padded.detach()))
        if min(counts) == max(counts):
            return pieces.flatten(0, 1)
        return torch.cat([piece[:count] for piece, count in zip(pieces, counts, strict=True)])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # Every rank computed the same loss, so its own slice is already the whole gradient of its rows.
        # The factor undoes the mean that DDP then takes over ranks.
        return gradient.split(ctx.counts)[ctx.rank] * len(ctx.counts), None, None


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return whole.view_as(whole)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # The parts' results were gathered, so their gradients carry that factor.
        return ctx.ranks.sum_((gradient / ctx.ranks.size).contiguous()), None


def pick_gpu(environment: Mapping[str, str], visible: int) -> tuple[int, str]:
    """Return a rank's index among the GPUs that it sees, be they all of the node's or its own, and the backend."""
    local_rank = int(environment["LOCAL_RANK"])
    local_ranks = int(environment.get("LOCAL_WORLD_SIZE", 1))
    on_node = int(environment.get("SLURM_GPUS_ON_NODE", visible))
    bound = any(name in environment for name in ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND"))
    # NCCL refuses two ranks on one GPU, which is how a distributed run is debugged on a workstation.
    return local_rank % visible, "nccl" if bound or local_ranks <= max(visible, on_node) else "gloo"


def _take_gpu(train: Train) -> str:
    """Make this rank's GPU the current one, and return the backend for its collectives."""
    backend = "nccl"
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        index, backend = pick_gpu(os.environ, torch.cuda.device_count())
        os.environ["LOCAL_RANK"] = str(index)  # Accelerate hands it to DDP as the device
        torch.cuda.set_device(index)
    devices.check_kernels()
    devices.choose_algorithms(train.deterministic)
    if not check_cuda_p2p_ib_support():  # RTX 40 cards on old drivers: `accelerate launch` does this
        os.environ.update(NCCL_P2P_DISABLE="1", NCCL_IB_DISABLE="1")
    return backend


def _join(backend: str, timeout: timedelta) -> None:
    """Start the process group, which Accelerate then adopts."""
    global _hosts
    if "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = str(cores_per_rank())
        torch.set_num_threads(cores_per_rank())
    rank, size, host = (os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    with watchdog(lambda: f"rank {rank} waits for all {size} ranks to connect, through {host}."):
        if not dist.is_initialized():
            store, own, everyone = next(dist.rendezvous("env://", timeout=timeout))
            choose_interface(store, own, everyone)
            dist.init_process_group(backend, store=store, rank=own, world_size=everyone, timeout=timeout)
        if _hosts is None:
            _hosts = dist.new_group(backend="gloo", timeout=timeout)


def cores_per_rank() -> int:
    share = os.environ.get("SLURM_CPUS_PER_TASK") if "TORCHELASTIC_RUN_ID" not in os.environ else None
    return max(1, min(cores(), int(share or cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))))


def leave() -> None:
    """After a run that all ranks have ended together."""
    global _hosts
    if dist.is_initialized():
        dist.barrier(group=_hosts)
        dist.destroy_process_group()
        _hosts = None
