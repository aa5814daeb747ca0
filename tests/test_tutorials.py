"""The tutorials run word for word: their `sh` blocks in a shell, and a crontab line as cron would run it."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import mean

import numpy as np
import pytest

import ucl_dist
from tests.test_docs import commands
from tests.tiny import CHECKOUT, environment
from ucl_dist.cli import parse
from ucl_dist.experiments.grid import expand


def follow(page, home):
    """Return all that the page's commands print. The first one that fails ends the test."""
    own = environment()
    for_cron = [f"HOME={home}", "PATH=/usr/bin:/bin", "OMP_NUM_THREADS=1", f"PYTHONPATH={own['PYTHONPATH']}"]
    script = []
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", (CHECKOUT / "docs" / page).read_text(), re.S | re.M):
        if language == "sh":
            script.append(text)
        elif language == "crontab":
            *_, command = text.split(maxsplit=5)
            script.append(f"(cd && {shlex.join(['env', '-i', *for_cron, '/bin/sh', '-c', command])})\n")
    own["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), own["PATH"]])
    own.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    line = ["bash", "-e", "-c", "".join(script)]
    done = subprocess.run(
        line, cwd=home, env={**own, "HOME": str(home)}, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_from_an_idea_to_a_table(tmp_path):
    follow("tutorial-paper.md", tmp_path)

    rows = [line.split(" & ") for line in Path("table.tex").read_text().splitlines()]
    accuracies = {}
    for title, method in (("MCC-LOO", "replay"), ("Anchor (ours)", "replay+anchor")):
        runs = sorted(Path("runs").glob(f"*-mcc_loo+{method}-s*"))
        assert len(runs) == 3
        scores = [ucl_dist.read_results(run)["knn"]["all_classes"] for run in runs]
        accuracies[method] = mean(score["accuracy"] for score in scores)
        assert accuracies[method] > mean(score["untrained"] for score in scores)
        [row] = [row for row in rows if row[0].startswith(title)]
        assert f"{accuracies[method]:.2f}" in row[1]
        assert (ucl_dist.read_metrics(runs[0])[-1].get("loss.anchor", 0) > 0) == ("anchor" in method)
        assert (runs[0] / "report.html").is_file()
    assert accuracies["replay"] != accuracies["replay+anchor"]
    assert Path("paper.pdf").stat().st_size > Path("figure.pdf").stat().st_size

    at_full_size = [words for words in commands(CHECKOUT / "docs" / "tutorial-paper.md", "") if words[0] != "download"]
    assert at_full_size
    for options in map(parse, at_full_size):
        assert expand(options.config, options.overrides, getattr(options, "grid", []), [])


def test_from_a_folder_of_photos_to_cron(tmp_path, real):
    """The reader's photos are some of the traffic signs. The weights come from the Hugging Face hub."""
    signs, folder = real("signs"), tmp_path / "encoder"
    for split in ("train", "test"):
        for kind in sorted((signs / "labelled" / split).iterdir())[::3]:
            shutil.copytree(kind, folder / "labelled" / split / kind.name)
    for month in (folder / "photos" / "2026-01", folder / "incoming" / "2026-02"):
        month.mkdir(parents=True)
        for photo in sorted((signs / "months" / month.name).iterdir())[::3]:
            shutil.copy(photo, month)

    printed = follow("tutorial-monthly.md", tmp_path)

    for start in ("Read ", "Pretrained: ", "After task 2026-01: ", "  Accepted. ", "exit status 3\n"):
        assert f"\n{start}" in printed
    assert re.search(r"\.png is most like( \S+\.png){3}\n", printed)
    status = ucl_dist.status(folder / "run")
    assert [(task["name"], task["outcome"]) for task in status["tasks"]] == [
        ("2026-01", "accepted"),
        ("2026-02", "accepted"),
    ]
    assert status["accuracy"] > status["start"]
    index = np.load(folder / "index.npz")
    assert index["features"].shape == (len(list(folder.glob("photos/*/*"))), 512)
    shipped = json.loads((folder / "serving" / "preprocessing.json").read_text())
    assert shipped["checksum"] == index["checksum"] == ucl_dist.load_encoder(folder / "run", "2026-02").checksum

    (folder / "run").rename(folder / "gone")
    failed = subprocess.run([folder / "update.sh"], capture_output=True, text=True, env=environment())
    assert (failed.returncode, "status 2" in failed.stderr) == (2, True)
