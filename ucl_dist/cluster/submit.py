"""Submitting a run or a sweep, with the jobs that build its shards."""

import logging
import math
import os
import re
import secrets
import shlex
import shutil
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.slurm.slurm import _make_sbatch_string

from ucl_dist.cluster.checks import Checks
from ucl_dist.cluster.follow import follow
from ucl_dist.cluster.job import Job
from ucl_dist.cluster.pack import Pack
from ucl_dist.cluster.queue import FOLDER, Queue, Ticket, largest_array, load_ticket
from ucl_dist.cluster.resources import RESERVED, SITES_MEMORY, Resources
from ucl_dist.cluster.snapshot import copy_package, frozen_config
from ucl_dist.data.shards.manifest import shard_folder
from ucl_dist.data.shards.status import resolve_loader
from ucl_dist.engine.devices import requirements
from ucl_dist.experiments.grid import Planned
from ucl_dist.experiments.history import Stage
from ucl_dist.experiments.identity import experiment
from ucl_dist.experiments.plugins import Plugin
from ucl_dist.experiments.runs import RUNS, START, Run
from ucl_dist.reporting.summary import one_line
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.locks import locked
from ucl_dist.runtime.storage import digest
from ucl_dist.workflows.continuing import Continuation
from ucl_dist.workflows.evaluate import Request, backbone_config, runs_to_score
from ucl_dist.workflows.planning import room, speeds
from ucl_dist.workflows.planning.costs import Hardware, Plan, Planner
from ucl_dist.workflows.planning.formats import short_form
from ucl_dist.workflows.reproduce import Reproduction

log = logging.getLogger(__name__)

T = TypeVar("T")

MEMORY_MARGIN = 1.5  # over the estimate of a job's need, since Slurm kills a job that takes more than it asked for
REQUEUES = 10_000  # Submitit's default of 3 would end a long run
# -P keeps a checkout in the working folder from hiding the snapshot.
PYTHON = f"{shlex.quote(sys.executable)} -P"


def submit(
    sweep: Sequence[Planned],
    resources: Resources,
    local: Sequence[str],
    dry_run: bool,
    wait: bool,
    row: Reproduction | None = None,
) -> int:
    """`local` is the command that does the same without Slurm. The jobs of a `row` go on to score their runs."""
    home = _home(local, dry_run)
    checks = Checks(resources.gpus_per_node > 0)
    todo = []
    for planned in sweep:
        done = checks.finished(planned.config)
        if done and not row:
            run, results = done
            log.info("Finished: %s  %s", run.path, one_line(results))
        else:
            todo.append(planned)
    if not todo:
        return 0
    plans = _show_costs(todo, resources, checks)
    needs = [plan.host_gib for plan in plans if plan.host_gib]
    submission = Submission(home, resources, checks, max(needs) if len(needs) == len(plans) else None, row)
    if dry_run:
        print(submission.scripts(todo), end="")
        return 0
    with locked(home / ".lock"):
        tickets = submission.send(todo)
    return follow(tickets) if wait else 0


def submit_row(asked: Reproduction, seeds: Sequence[str], resources: Resources, dry_run: bool, wait: bool) -> int:
    """Submit a published row. Each job's log ends with its figure beside the paper's."""
    local = ["ucl-dist", "reproduce", asked.name, *asked.overrides, *(["--seeds", *seeds] if seeds else [])]
    if asked.row.table.trains:
        return submit(asked.cells(seeds), resources, local, dry_run, wait, asked)
    home = _home(local, dry_run)
    backbone_config([], asked.request())  # so that a mistake is told now, and the weights are downloaded here
    submission = Submission(home, resources, Checks(resources.gpus_per_node > 0), room.host_need(0, None) / 2**30)
    if dry_run:
        print(submission.script(build=False, after=[]), end="")
        return 0
    with locked(home / ".lock"):
        ticket = submission.send_backbone_row(asked, seeds)
    return follow([ticket]) if wait else 0


def submit_to_continue(path: Path, asked: Continuation, resources: Resources, dry_run: bool, wait: bool) -> int:
    """Submit one job, which also reads the new tasks."""
    home = _home(["ucl-dist", "continue", str(path), *asked.overrides], dry_run)
    run = Run(path.absolute())
    if Stage.of(run).finished and not dry_run:  # the last continuation was killed as it moved in
        with run.claimed():
            Stage.of(run).commit()
    asked.config(run)  # so that a mistake is told now
    submission = Submission(home, resources, Checks(resources.gpus_per_node > 0), _host_gib([run]))
    if dry_run:
        print(submission.script(build=False, after=[]), end="")
        return 0
    with locked(home / ".lock"):
        ticket = submission.send_to_continue(run, asked)
    return follow([ticket]) if wait else 0


def submit_to_score(paths: Sequence[Path], request: Request, resources: Resources, dry_run: bool, wait: bool) -> int:
    """An array with a job for each run."""
    home = _home(["ucl-dist", "eval", *map(str, paths)], dry_run)
    runs = [Run(run.path.absolute()) for run in runs_to_score(paths, request)]
    for run in runs:  # so that a mistake is told now
        request.config(run)
        run.encoder_name(request.task)
    submission = Submission(home, resources, Checks(resources.gpus_per_node > 0), _host_gib(runs))
    if dry_run:
        print(submission.script(build=False, after=[], runs=len(runs)), end="")
        return 0
    with locked(home / ".lock"):
        tickets = submission.send_to_score(runs, request)
    return follow(tickets) if wait else 0


def _home(local: Sequence[str], dry_run: bool) -> Path:
    if not dry_run and not (shutil.which("sbatch") and shutil.which("srun")):
        raise UserError(
            f"There is no Slurm here: sbatch is not on the PATH. To run on this machine:\n  {shlex.join(local)}"
        )
    home = RUNS.absolute() / FOLDER
    if set(str(home)) & set("%\\\n\r"):
        raise UserError(f"Slurm would rewrite the %, \\ or line break in {home}. Submit from another folder.")
    return home


def _host_gib(runs: Sequence[Run]) -> float:
    """Estimate the memory of a process that works on one of these stored runs."""
    encoders = [run.encoder(START) for run in runs]
    return room.host_need(max((path.stat().st_size for path in encoders if path.is_file()), default=0), None) / 2**30


def _pieces(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _show_costs(runs: Sequence[Planned], resources: Resources, checks: Checks) -> list[Plan]:
    """Print the costs on standard error, which leaves a dry run's output a script."""
    with redirect_stdout(sys.stderr):
        if resources.gpus_per_node:
            log.info("%s", requirements())
        hardware = Hardware.asked_for(resources.nodes, resources.gpus_per_node, look_here=False)
        hardware = hardware.shared(resources.runs_per_gpu, resources.cpus_per_task, runs)
        plans = Planner(hardware, speeds.known(runs), checks.outline).plan(runs, detailed=False)
        log.info("%s", short_form(plans, hardware))
        if hardware.runs_per_gpu > hardware.cores:
            log.warning("%d runs will wait for %d cores. Raise --cpus-per-task.", hardware.runs_per_gpu, hardware.cores)
    return plans


class Submission:
    """The jobs of one command, which share a folder with their logs and their copy of the code."""

    def __init__(
        self, home: Path, resources: Resources, checks: Checks, host_gib: float | None, row: Reproduction | None = None
    ) -> None:
        """`host_gib` is the memory that one process of a run on a GPU needs."""
        self._row = row
        self._host_gib = host_gib if resources.leaves_memory_open else None
        self._home = home
        self._resources = resources
        self._checks = checks
        self._token = secrets.token_hex(3)
        self._folder = home / f"{datetime.now():%Y%m%d-%H%M%S}-{self._token}"

    def script(self, build: bool, after: Sequence[str], runs: int = 1) -> str:
        """Return the scripts of all the arrays that so many runs take."""
        command = f"{PYTHON} -u -m submitit.core._submit {shlex.quote(str(self._folder))}"
        parameters = self._parameters(build, after, runs)
        counts = [len(array) if len(array) > 1 else None for array in self._arrays(range(runs))]
        return "\n".join(_make_sbatch_string(command, self._folder, map_count=count, **parameters) for count in counts)

    def scripts(self, runs: Sequence[Planned]) -> str:
        builds = [self.script(build=True, after=[]) for _ in self._builds(runs)]
        count = len({planned.key for planned in runs})
        return "\n".join([*builds, self.script(False, ["BUILD_JOB"] if builds else [], count)])

    def _arrays(self, runs: Sequence[T]) -> list[Sequence[Sequence[T]]]:
        """The runs of each job of each array. Neighbours in a sweep share a job, since they last about as long."""
        jobs = _pieces(runs, self._resources.runs_per_gpu)
        return _pieces(jobs, largest_array(self._resources.cluster) if len(jobs) > 1 else 1)

    def _queued(self, key: str, queue: Queue) -> Ticket | None:
        path = self._ticket_path(key)
        ticket = load_ticket(path) if path.is_file() else None
        if ticket is None or not queue.is_active(ticket):
            return None
        log.info("Already in the queue as job %s: %s", ticket.job_id, ticket.label)
        return ticket

    def send_to_continue(self, run: Run, asked: Continuation) -> Ticket:
        key = f"continue-{digest([str(run.path.resolve()), repr(asked)])[:16]}"
        queued = self._queued(key, Queue())
        if queued:
            return queued
        overrides, plugins = self._frozen(asked.overrides, asked.plugins)
        fields = {**asdict(asked), "overrides": overrides, "plugins": plugins}
        job = Job([], str(self._folder), continued=(str(run.path), fields))
        [ticket] = self._sbatch({key: (job, {"label": f"continue {run.path}", "experiment": None})}, False, [])
        return ticket

    def send_backbone_row(self, asked: Reproduction, seeds: Sequence[str]) -> Ticket:
        key = f"reproduce-{digest([repr(asked), seeds])[:16]}"
        queued = self._queued(key, Queue())
        if queued:
            return queued
        overrides, _ = self._frozen(asked.overrides, [])
        job = Job([], str(self._folder), reproduced=(asked.name, overrides, list(seeds)))
        [ticket] = self._sbatch({key: (job, {"label": f"reproduce {asked.name}", "experiment": None})}, False, [])
        return ticket

    def send_to_score(self, runs: Sequence[Run], request: Request) -> list[Ticket]:
        queue = Queue()
        keys = {f"eval-{digest([str(run.path.resolve()), repr(request)])[:16]}": run for run in runs}
        earlier = {key: self._queued(key, queue) for key in keys}
        tickets = [ticket for ticket in earlier.values() if ticket]
        if len(tickets) == len(keys):
            return tickets
        overrides, plugins = self._frozen(request.overrides, request.plugins)
        fields = {**asdict(request), "overrides": overrides, "plugins": plugins}
        jobs = {
            key: (
                Job([], str(self._folder), scored=(str(run.path), fields)),
                {"label": f"eval {run.path}", "experiment": None},
            )
            for key, run in keys.items()
            if earlier[key] is None
        }
        return [*tickets, *self._sbatch(jobs, build=False, after=[])]

    def _frozen(self, overrides: Sequence[str], plugins: Sequence[Path]) -> tuple[list[str], list[str]]:
        """Copy the code for work on a stored run. Returns the job's own overrides and plug-ins."""
        copy_package(self._folder)
        device = f"train.device={'cuda' if self._resources.gpus_per_node else 'cpu'}"
        return [device, *overrides], [str(Plugin(path).copy_into(self._folder / "files")) for path in plugins]

    def send(self, runs: Sequence[Planned]) -> list[Ticket]:
        """Submit what is not in the queue already. Returns the tickets of both, builds first."""
        queued = partial(self._queued, queue=Queue())
        earlier = {planned.key: queued(planned.key) for planned in runs}
        # Cells that differ only in their scoring are one job, which trains once.
        new: dict[str, list[Planned]] = {}
        for planned in runs:
            if earlier[planned.key] is None:
                new.setdefault(planned.key, []).append(planned)
        tickets = [ticket for ticket in earlier.values() if ticket]
        if not new:
            return tickets
        copy_package(self._folder)
        builds = [
            queued(key) or self._sbatch({key: self._job([planned], build=True)}, build=True, after=[])[0]
            for key, planned in self._builds([cells[0] for cells in new.values()]).items()
        ]
        jobs = {key: self._job(cells, build=False) for key, cells in new.items()}
        sent = self._sbatch(jobs, build=False, after=[ticket.job_id for ticket in builds])
        cancel = ["scancel", *([f"--clusters={sent[0].cluster}"] if sent[0].cluster else [])]
        arrays = dict.fromkeys(ticket.job_id.partition("_")[0] for ticket in sent)
        log.info("To watch: ucl-dist status\nTo cancel: %s", shlex.join([*cancel, *arrays]))
        return [*builds, *tickets, *sent]

    def _builds(self, runs: Sequence[Planned]) -> dict[str, Planned]:
        """One run for each shard folder that is not ready."""
        waiting = [planned for planned in runs if self._checks.manifest(planned.config) is None]
        places = [[str(shard_folder(p.config.data)), resolve_loader(p.config.data)] for p in waiting]
        return {f"build-{digest(place)[:16]}": planned for place, planned in zip(places, waiting, strict=True)}

    def _ticket_path(self, key: str) -> Path:
        return self._home / "tickets" / f"{key}.json"

    def _parameters(self, build: bool, after: Sequence[str], runs: int) -> dict[str, Any]:
        resources = self._resources
        parameters = resources.parameters(f"ucl-{'build' if build else 'dist'}-{self._token}", build)
        # A CPU job asks for none, and fits its step to what it is given.
        if self._host_gib and resources.gpus_per_node and not build:
            processes = resources.gpus_per_node * min(runs, resources.runs_per_gpu)
            parameters["mem"] = f"{math.ceil(MEMORY_MARGIN * self._host_gib * processes)}G"
        code = shlex.quote(str(self._folder / "code"))
        parameters["setup"] = [
            "export SLURM_EXPORT_ENV=ALL",  # or, after export=NONE, srun would keep these lines from the tasks
            *self._resources.setup,
            f"export PYTHONPATH={code}${{PYTHONPATH:+:$PYTHONPATH}}",
        ]
        if after:
            others = parameters["additional_parameters"]
            others["dependency"] = ",".join(filter(None, [others.get("dependency"), ":".join(["afterok", *after])]))
            others["kill_on_invalid_dep"] = "yes"  # or it would wait for ever behind a build that failed
        return parameters

    def _job(self, cells: list[Planned], build: bool) -> tuple[Job, dict[str, Any]]:
        """Return a job, with what its ticket says of it."""
        configs = [frozen_config(cell.config, self._folder, self._resources.gpus_per_node > 0) for cell in cells]
        first = cells[0]
        of_run = {"label": first.name, "experiment": experiment(first.config), "choices": first.label}
        of_build = {"label": f"shards in {shard_folder(first.config.data)}", "experiment": None}
        row = (self._row.name, list(self._row.overrides), list[str]()) if self._row else None
        return Job(configs, str(self._folder), build, reproduced=row), of_build if build else of_run

    def _sbatch(self, work: dict[str, tuple[Job, dict[str, Any]]], build: bool, after: Sequence[str]) -> list[Ticket]:
        """Tickets are saved array by array, so a refusal loses none of the jobs that were accepted."""
        resources = self._resources
        parameters = self._parameters(build, after, len(work))
        size = f"{parameters['nodes']} nodes, {0 if build else resources.gpus_per_node} GPUs each"
        about_job = {"job_name": parameters["job_name"], "folder": str(self._folder), "cluster": resources.cluster}
        tickets = []
        for array in self._arrays(list(work)):
            jobs = [_packed([work[key][0] for key in keys]) for keys in array]
            for keys, job_id in zip(array, self._submit_array(jobs, parameters, build), strict=True):
                for place, key in enumerate(keys):
                    ticket = Ticket(job_id, place=place if len(keys) > 1 else None, **about_job, **work[key][1])
                    ticket.save(self._ticket_path(key))
                    share = f"run {place} of the {len(keys)} that share it" if len(keys) > 1 else size
                    log.info("Submitted job %s (%s): %s\n  Log: %s", job_id, share, ticket.label, ticket.log)
                    tickets.append(ticket)
        return tickets

    def _submit_array(self, jobs: Sequence[Job | Pack], parameters: dict[str, Any], build: bool) -> list[str]:
        """Return the jobs' ids. If the site refuses the memory that we chose, that is taken out of `parameters`."""
        executor = submitit.SlurmExecutor(self._folder, max_num_timeout=REQUEUES, python=PYTHON)
        executor.update_parameters(**parameters)
        kept = _inherited(parameters, build)
        try:
            with submitit.helpers.clean_env():
                os.environ.update(kept)
                return [job.job_id for job in executor.submit_array(jobs)]
        except (FailedJobError, FailedSubmissionError) as error:
            reason = str(error).strip()
            if not (self._host_gib and parameters["mem"] and "mem" in reason.lower()):
                raise UserError(f"Slurm refused the job: {reason}") from error
        log.warning(
            "Slurm refused --mem %s, so the job takes the site's default, as with --mem %s: %s",
            *(parameters["mem"], SITES_MEMORY, reason),
        )
        parameters["mem"] = None
        return self._submit_array(jobs, parameters, build)


def _packed(jobs: Sequence[Job]) -> Job | Pack:
    return Pack([replace(job, place=place) for place, job in enumerate(jobs)]) if len(jobs) > 1 else jobs[0]


def _inherited(parameters: dict[str, Any], build: bool) -> dict[str, str]:
    """Return Slurm's variables that a job needs: where Slurm is, and sbatch defaults that the script does not set."""
    given = {key for key, value in {**parameters, **parameters["additional_parameters"]}.items() if value is not None}
    names = {"time": "timelimit", "mem": "mem_per_node", "array": "array_inx"}
    ours = {f"SBATCH_{names.get(key, key).replace('-', '_').upper()}" for key in (*given, *RESERVED)}
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("SLURM_CONF", "SBATCH_"))
        and name not in ours
        and not (build and re.search("GRES|GPU", name))
    }
