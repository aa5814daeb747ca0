"""What a job asks Slurm for: a site's defaults, then the command line."""

import math
import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ucl_dist.config.section import Count, Section
from ucl_dist.config.text import parse_tree
from ucl_dist.experiments.loading import validated
from ucl_dist.runtime.errors import UserError, unknown
from ucl_dist.runtime.storage import read_text

# A line break would end an #SBATCH line and begin a command.
Line = Annotated[str, Field(pattern=r"^[^\n\r\x00]+$")]
# Submitit and the ranks depend on these, or they have a flag of their own.
RESERVED = (
    *("array", "output", "error", "open-mode", "signal", "chdir", "wrap", "wait", "parsable", "no-requeue"),
    *("nodes", "ntasks", "ntasks-per-node", "gpus-per-node", "cpus-per-task", "time"),
)
SITES_MEMORY = "site"  # as --mem, it leaves a job's memory to Slurm's default


class Resources(Section):
    """The launcher's flags. docs/cluster.md describes them."""

    nodes: Count = 1
    gpus_per_node: Annotated[int, Field(ge=0)] = 1
    runs_per_gpu: Count = 1
    cpus_per_task: Count = 8
    mem: Line | None = None
    time: Line = "4:00:00"
    partition: Line | None = None
    build_partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    constraint: Line | None = None
    setup: tuple[str, ...] = ()
    sbatch: tuple[Line, ...] = ()

    @property
    def minutes(self) -> int:
        match = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", self.time)
        if match:
            days, *clock = match.groups()
            # Slurm reads M and M:S, unless there are days or three fields.
            units = (60, 1, 1 / 60) if days or clock[2] else (1, 1 / 60, 0)
            minutes = 1440 * int(days or 0) + sum(int(n or 0) * u for n, u in zip(clock, units, strict=True))
            if minutes > 0:
                return math.ceil(round(minutes, 6))
        raise UserError(f"--time {self.time} is no time limit. Write minutes, H:MM:SS or D-HH:MM:SS.")

    @property
    def other_options(self) -> dict[str, str | bool]:
        options: dict[str, str | bool] = {}
        for option in self.sbatch:
            name, equals, value = option.lstrip("-").partition("=")
            if not re.fullmatch(r"[a-z][a-z-]+", name):
                raise UserError(f"--sbatch takes a long option's name, as in exclude=node7, not '{option}'.")
            if name in RESERVED:
                raise UserError(f"--sbatch cannot set {name}: the launcher does, or has a flag for it.")
            if name == "gres":  # a site's GPUs and a command's scratch disk add up
                named = {one.partition(":")[0] for one in value.split(",")}
                earlier = [one for one in str(options.get(name, "")).split(",") if one.partition(":")[0] not in named]
                value = ",".join(filter(None, [*earlier, value]))
            options[name.replace("-", "_")] = value if equals else True
        return options

    @property
    def cluster(self) -> str | None:
        """Return the cluster that jobs go to, if it is not the login node's own."""
        options = self.other_options
        environment = os.environ
        named = options.get("clusters") or options.get("cluster")
        named = named or environment.get("SBATCH_CLUSTERS") or environment.get("SLURM_CLUSTERS")
        if named and ("," in str(named) or named == "all"):
            raise UserError(f"Name one cluster, not {named}: a run waits for its shards' job, and resumes, on one.")
        return str(named) if named else None

    @property
    def leaves_memory_open(self) -> bool:
        """Return whether the user has said nothing of memory, in any of the ways that sbatch takes."""
        options = self.other_options.keys() & {"mem", "mem_per_cpu", "mem_per_gpu", "exclusive"}
        variables = [name for name in os.environ if name.startswith(("SBATCH_MEM_PER_", "SBATCH_EXCLUSIVE"))]
        return not (self.mem or options or variables)

    def parameters(self, name: str, build: bool = False) -> dict[str, Any]:
        """Return Submitit's parameters. The job that builds shards takes one node and no GPU."""
        others = self.other_options
        gpus = 0 if build else self.gpus_per_node
        if self.cluster:
            others.pop("cluster", None)
            others["clusters"] = self.cluster
        if build:
            others = _without_gpus(others)
        per_node: int | str = gpus
        if "gpus_per_task" in others and gpus:
            # That would hide a node's other GPUs from a rank, which can make NCCL fail. This asks for the same ones.
            kind, colon, count = str(others.pop("gpus_per_task")).rpartition(":")
            if count != "1":
                raise UserError("A process uses one GPU, so --sbatch gpus-per-task takes 1 or TYPE:1.")
            per_node = f"{kind}{colon}{gpus}"
        # Some sites want GPUs asked for by type. `gpus_per_node` then only counts the processes.
        asked_otherwise = any(_asks_for_gpus(key, value) for key, value in others.items())
        return {
            "job_name": others.pop("job_name", name),
            "nodes": 1 if build else self.nodes,
            "ntasks_per_node": max(1, gpus),
            "gpus_per_node": None if asked_otherwise else per_node or None,
            "cpus_per_task": self.cpus_per_task,
            "mem": None if self.mem == SITES_MEMORY else self.mem,
            "time": self.minutes,
            "signal_delay_s": min(120, 15 * self.minutes),
            "partition": (build and self.build_partition) or self.partition,
            "account": self.account,
            "qos": self.qos,
            "constraint": None if build and self.build_partition else self.constraint,
            "wckey": None,
            "stderr_to_stdout": True,
            # Slurm 22.05's srun does not inherit the count of cores.
            "srun_args": ["--kill-on-bad-exit=1", f"--cpus-per-task={self.cpus_per_task}"],
            "additional_parameters": {"requeue": True, **others},
        }


def _asks_for_gpus(key: str, value: str | bool) -> bool:
    listed = key in ("gres", "tres_per_task") and any(map(is_gpu, str(value).split(",")))
    return listed or key in ("gpus", "gpus_per_task", "gpus_per_socket")


def is_gpu(resource: str) -> bool:
    """Return whether one item of a list of generic resources is a GPU, or a share of one."""
    return re.match(r"(gres[/:])?(gpu|shard|mps)\b", resource) is not None


def _without_gpus(options: dict[str, str | bool]) -> dict[str, str | bool]:
    kept = {key: value for key, value in options.items() if not re.search("gres|gpu", key)}
    kept = {key: value for key, value in kept.items() if not _asks_for_gpus(key, value)}
    rest = [one for one in str(options.get("gres", "")).split(",") if one and not is_gpu(one) and "gpu" not in one]
    return {**kept, "gres": ",".join(rest)} if rest else kept


def read_resources(flags: dict[str, Any], site: Path | None) -> Resources:
    """Read the site's defaults and the flags.

    Flags replace the site's values, except that set-up lines and sbatch options add to them.
    """
    named = site or os.environ.get("UCL_DIST_SITE")
    path = Path(named or "~/.config/ucl-dist/slurm.yaml").expanduser()
    tree = parse_tree(read_text(path), str(path)) if named or path.is_file() else {}
    tree = {key.replace("-", "_"): value for key, value in tree.items() if value is not None}
    if "runs_per_gpu" in tree:
        raise UserError(f"runs_per_gpu depends on the runs, so {path} cannot set it. Use --runs-per-gpu.")
    for key in tree.keys() - Resources.model_fields.keys():
        raise unknown(f"key in {path}:", key, Resources.model_fields)
    defaults = validated(Resources, tree)
    for key in Resources.model_fields:
        value = flags.get(key)
        if value is not None:
            tree[key] = [*getattr(defaults, key), *value] if isinstance(value, list) else value
    resources = validated(Resources, tree)
    resources.parameters("")  # refuses a bad time or option now
    if resources.runs_per_gpu > 1 and (resources.nodes > 1 or resources.gpus_per_node > 1):
        raise UserError(
            "With --runs-per-gpu, a job has one GPU, which its runs share. Set --nodes 1 --gpus-per-node 1."
        )
    return resources
