"""The launcher against a real Slurm."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.cli.test_commands import failing_plugin, wait_until
from tests.tiny import CHECKOUT, PRECISE, Tiny, assert_same_run
from tests.workflows.test_continuing import MONTHS, Photos
from tests.workflows.test_reproduce import SMALL, sample
from ucl_dist.cli import main
from ucl_dist.experiments.runs import Run, find_runs

pytestmark = pytest.mark.xdist_group("slurm")
CPU_JOB = ("--gpus-per-node", "0", "--cpus-per-task", "1")


def submitted(output):
    return re.findall(r"Submitted job (\S+)", output)


def test_four_nodes_build_their_shards_and_agree_with_one_process(cluster, tiny, without_reports):
    words = tiny.arguments("data.loader=auto", *PRECISE, "stream.repeats=1", name=None)
    output = cluster.launch("--nodes", 4, *CPU_JOB, "--wait", *words)
    build, job = submitted(output)
    assert f"To cancel: scancel {job}" in output
    assert "After task 2" in output
    assert re.search(
        r"Building shards|Checking images", next(Path("runs/slurm").glob(f"*/{build}_0_log.out")).read_text()
    )
    assert not re.search(r"Building shards|Checking images", output)
    [spread] = find_runs([Path("runs")])
    assert spread.results()["world_size"] == 4
    assert main(["train", *words, "run_dir=local", "train.device=cpu"]) == 0
    assert_same_run(spread, Run(Path("local")), exact=False)


def test_a_run_goes_on_as_a_job(cluster, tiny_root, tmp_path, without_reports):
    photos = Photos(tmp_path, tiny_root)
    run = photos.begin(*PRECISE)
    photos.arrive(*MONTHS[2:])
    assert "After task 2026-04" in cluster.launch("--continue", run.path, *CPU_JOB, "--wait")
    assert run.record()["starts"][-1]["slurm_job"]
    assert_same_run(run, photos.unbroken(*PRECISE), exact=False)


def test_a_tunings_winner_and_then_its_probes_run_as_jobs(cluster, tiny):
    for rate in (0.001, 0.002):
        tiny.train("data.validation=0.3", f"optimizer.lr={rate}", "stream.repeats=1", name=f"sweep/{rate}")
    assert "is the best of 2" in cluster.launch("--tune", "sweep", *CPU_JOB, "--wait")
    [run] = find_runs([Path("sweep/tuned")])
    assert run.results()["split"] == "test"
    cluster.launch("--eval", "sweep/tuned", "--linear", "--cassle-epochs", 1, "eval.k=1", *CPU_JOB, "--wait")
    [scores] = run.last_evaluations()
    assert (scores["protocols"], scores["knn"]["all_classes"]["k"]) == (["cassle_linear", "linear"], 1)


def test_the_headline_command_runs_on_four_simulated_gpus(cluster, real):
    pytest.importorskip("ffcv")
    Path("data").mkdir()
    Path("data/imagenet100").symlink_to(real("imagenet100"))
    # The login node has no GPU. Each job's log then shows the graphs that were compiled, and what was imported.
    setup = f"export PYTHONPATH={CHECKOUT}/tools/rehearsal/startup SIM_TRITON=1"
    setup += " TORCH_LOGS=graph_code,graph_breaks PYTHONPROFILEIMPORTTIME=1"
    line = [
        "--nodes",
        4,
        "--config",
        "imagenet100_seq",
        "--config",
        "debug",
        "train.compile=true",
        "train.graphs=true",
        "data.max_side=64",
    ]
    output = cluster.launch(*line, "--setup", setup, "--cpus-per-task", 1, "--wait")
    assert "(4 nodes, 1 GPUs each)" in output
    [run] = find_runs([Path("runs")])
    results = run.results()
    assert (results["world_size"], results["precision"], results["loader"]) == (4, "bf16", "ffcv")
    assert f"Plan: {results['steps']} steps, {results['crops']:,} crops" in output
    assert run.record()["starts"][0]["device"] == "Simulated GPU"
    assert len(results["knn"]["all_classes"]["matrix"]) == 10
    for rank in range(4):
        log = next(Path("runs/slurm").glob(f"*/{submitted(output)[1]}_{rank}_log.out")).read_text()
        assert "ucl_dist.sum_in_turn" in log
        assert "Graph break" not in log
        assert "CUDA graph of" not in log
        assert "ucl_dist.data.views.kernels" in log
        assert "kernels do not work" not in log


def test_a_preempted_job_requeues_with_the_code_that_was_submitted_and_scancel_ends_it(cluster, tiny):
    hold = "__import__('time').sleep(0.5 * os.path.exists('hold'))"
    words = [*failing_plugin(tiny.folder, hold), "stream.epochs=8"]
    cluster.ucl_dist("train", "--procs", 2, *tiny.arguments(*words, name="unbroken"))
    unbroken, run = Run(tiny.folder / "unbroken"), Run(tiny.folder / "run")
    Path("hold").touch()  # which slows the second task down
    shutil.copytree(CHECKOUT / "ucl_dist", "ucl_dist")
    line = ["--nodes", 2, *CPU_JOB, *tiny.arguments(*words)]
    [job] = submitted(cluster.ucl_dist("submit", *line))
    assert f"Already in the queue as job {job}" in cluster.launch(*line)
    plugin = Path("failing.py").read_text()
    for edited in ("failing.py", "ucl_dist/workflows/training.py"):
        Path(edited).write_text("raise SystemExit('edited after submitting')")

    def train_on(starts):
        wait_until(lambda: run.exists and len(run.record()["starts"]) == starts)
        steps = max(24, len(run.metrics()))
        wait_until(lambda: len(run.metrics()) > steps)

    # First the warning that comes before a time limit, then a real preemption, which sends only SIGTERM.
    train_on(starts=1)
    cluster.run("scancel", "--signal=USR2", job)
    train_on(starts=2)
    cluster.run("sbatch", "--partition=urgent", "--nodes=4", "--exclusive", "--wrap=true")
    train_on(starts=3)
    cluster.run("scancel", job)
    cluster.wait()
    log = next(Path("runs/slurm").glob(f"*/{job}_0_log.out")).read_text()
    assert log.count("requeueing") == 1
    assert log.count("Stopped by SIGTERM and saved") == 2
    assert run.state == "stopped"
    assert 24 < len(run.metrics()) < 48

    shutil.rmtree("ucl_dist")
    Path("hold").unlink()
    Path("failing.py").write_text(plugin)
    cluster.launch("--wait", *line)
    assert_same_run(run, unbroken, exact=True)


def test_a_sweep_shares_one_build_and_a_node_and_keeps_names_as_text(cluster, tiny, monkeypatch):
    odd = tiny.folder / 'it\'s a "b" $(touch ran) `touch ran` #x'
    odd.mkdir()
    monkeypatch.chdir(odd)
    line = [*CPU_JOB, "--sbatch", "comment=a 'b' $(touch ran)", "--sbatch", "nodelist=n1", "--setup", "touch set-up"]
    line += Tiny(shutil.copytree(tiny.root, odd / "images"), odd).arguments(name=None)
    output = cluster.launch(*line, "--wait", "--seeds", 0, 1)
    build, *array = submitted(output)
    assert array == [f"{int(build) + 1}_0", f"{int(build) + 1}_1"]
    assert "Comment=a 'b' $(touch ran)" in cluster.run("scontrol", "show", "job", array[0])
    assert [run.state for run in find_runs([Path("runs")])] == ["finished"] * 2
    assert Path("set-up").exists()
    assert not list(tiny.folder.rglob("ran"))

    again = cluster.launch(*line, "--sbatch", "hold", "--seeds", 0, 1, 2)
    assert (again.count("Finished: "), len(submitted(again))) == (2, 1)
    shown = cluster.ucl_dist("status")
    assert (shown.count("finished"), len(re.findall(r"seed=2 +queued", shown))) == (2, 1)


def test_a_rank_that_raises_ends_the_job_with_its_error(cluster, tiny):
    words = failing_plugin(tiny.folder, "raise ValueError('my bug')")
    tiny.train(*words, "train.stop_after=0")
    output = cluster.launch("--nodes", 2, *CPU_JOB, "--wait", *tiny.arguments(*words), status=1)
    assert "Rank 1: ValueError('my bug')" in output
    assert "my bug" in (tiny.folder / "run" / "error.txt").read_text()


def test_a_failed_build_fails_the_run_that_waits_for_it(cluster, tiny):
    broken = Tiny(shutil.copytree(tiny.root, tiny.folder / "images"), tiny.folder)
    (broken.root / "train" / "a" / "0.png").write_bytes(b"")
    assert "a/0.png: empty" in cluster.launch(*CPU_JOB, "--wait", *broken.arguments(), status=2)
    assert not cluster.run("squeue", "--noheader")


def test_each_rank_sees_its_nodes_gpus_and_the_snapshot_whatever_sbatch_is_told(cluster, tiny):
    Path("seen.py").write_text(
        "import os, ucl_dist; BACKBONES = {}\n"
        "if 'RANK' in os.environ: print('sees', os.environ.get('CUDA_VISIBLE_DEVICES'), ucl_dist.__file__, flush=True)"
    )
    words = ["plugins=[seen.py]", "stream.per_task=2"]
    tiny.train(*words, "train.stop_after=0")
    line = ["--gpus-per-node", 2, "--cpus-per-task", 1, "--sbatch", "gpus-per-task=1", "--sbatch", "export=NONE"]
    output = cluster.launch(*line, "--wait", *tiny.arguments(*words))
    assert re.search(r"sees 0,1 .*/runs/slurm/.*/code/ucl_dist", output)
    assert Run(tiny.folder / "run").results()["world_size"] == 2


def test_a_job_that_never_gets_anywhere_stops_requeueing(cluster, tiny):
    Path("slow.py").write_text(
        "import os, time; BACKBONES = {}\n"
        "if 'RANK' in os.environ: open('starts', 'a').write('.'); os.kill(os.getpid(), 12); time.sleep(100)"
    )
    tiny.train("plugins=[slow.py]", "train.stop_after=0")
    output = cluster.launch(*CPU_JOB, "--wait", *tiny.arguments("plugins=[slow.py]"), status=2)
    assert "2 starts in a row saved nothing new" in output
    assert Path("starts").read_text() == ".."


def test_a_command_typed_into_sruns_shell_runs_alone(cluster, tiny):
    train = shlex.join([sys.executable, "-m", "ucl_dist", "train", *tiny.arguments("stream.repeats=1")])
    srun = ["srun", "--ntasks=4", "--pty", "bash", "-c", f"test -t 0 && {train}; exit"]
    output = cluster.run(sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])", *srun)
    assert "This shell is one of srun's 4 tasks" in output
    assert Run(tiny.folder / "run").results()["world_size"] == 1


def test_slurms_refusal_is_passed_on(cluster, tiny):
    assert "nvalid partition" in cluster.launch("--partition", "nope", *CPU_JOB, *tiny.arguments(), status=2)


def test_a_flag_outranks_a_users_sbatch_variable_and_the_others_stay(cluster, tiny):
    line = ["--time", 30, "--sbatch", "hold", *CPU_JOB, *tiny.arguments()]
    job = submitted(cluster.launch(*line, SBATCH_TIMELIMIT="5", SBATCH_PARTITION="urgent"))[-1]
    assert re.search(r"TimeLimit=00:30:00.*Partition=urgent", cluster.run("scontrol", "show", "job", job), re.S)


def test_a_bare_srun_is_one_run(cluster, tiny):
    cluster.run("srun", "--nodes=2", sys.executable, "-m", "ucl_dist", "train", *tiny.arguments("stream.repeats=1"))
    assert Run(tiny.folder / "run").results()["world_size"] == 2


def test_a_published_row_is_trained_and_scored_by_one_job(cluster, real):
    output = cluster.launch("cmp_simsiam_cifar100", *SMALL, *sample(real), *CPU_JOB, "--wait")
    [run] = find_runs([Path("runs")])
    [scores] = run.last_evaluations()
    assert f"This run   {scores['multi_view']['accuracy']:.2f}, from one seed" in output
    assert "Published  30.2 ± 0.7" in output
