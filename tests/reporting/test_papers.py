"""Tables and figures that go into a paper as they are."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_rel

from tests.reporting.test_reports import report, rows
from tests.tiny import Tiny
from ucl_dist.cli import main
from ucl_dist.experiments.identity import Identity
from ucl_dist.reporting import ranking
from ucl_dist.reporting.contents import rounded_count
from ucl_dist.reporting.groups import Group
from ucl_dist.reporting.published_names import entitle

pytestmark = pytest.mark.xdist_group("papers")


def row(values, seeds=None, joint=False):
    scores = [{"accuracy": value, "forgetting": value} for value in values]
    return Group(Identity(joint=joint), "", seeds=list(seeds or range(len(values))), scores=scores)


@given(st.integers(0, 10**6), st.integers(2, 6))
def test_bold_is_the_best_and_what_scipys_paired_test_cannot_tell_from_it(seed, count):
    rng = np.random.default_rng(seed)
    table = rng.normal(50, 5, count) + rng.normal(0, 2, (4, 1)) + rng.normal(0, 1, (4, count))
    groups = [row(values[order], order.tolist()) for values in table for order in [rng.permutation(count)]]
    for key, pick in ("accuracy", np.argmax), ("forgetting", np.argmin):
        best = pick(table.mean(1))
        expected = [i for i in range(4) if i == best or ttest_rel(table[i], table[best]).pvalue >= 0.05]
        assert [groups.index(one) for one in ranking.leaders(groups, key)] == expected


def test_joint_training_is_no_rival_and_one_seed_gives_no_test():
    best, other, joint = row([50]), row([49.9]), row([70], joint=True)
    assert ranking.leaders([joint, other, best], "accuracy") == [best]
    assert len(ranking.remarks([joint, other, best], ["accuracy"])) == 3
    assert ranking.leaders([joint, best], "accuracy") == []


def test_methods_and_benchmarks_have_their_published_names():
    names = {
        ("cifar100_split", "barlow+lump+atd"): ("Split CIFAR-100", "Barlow Twins + LUMP + ATD"),
        ("imagenet100_cassle_data", "vicreg+cassle"): ("ImageNet-100, data-incremental", "VICReg + CaSSLe"),
        ("cifar10_seq_bl", "emp_ssl+replay"): ("Seq-CIFAR-10, blurred", "EMP-SSL"),
        ("cifar100_budget", "simclr+climb+cla_e"): ("Online CIFAR-100", "SimCLR + CLIMB"),
        ("my_set_seq", "mcc+mine"): ("my_set_seq", "MCC + mine without replay"),
    }
    groups = [
        Group(
            Identity({"memory.policy": "none" if "mine" in method else "fifo"}),
            "",
            benchmark=benchmark,
            method=method,
            stem=method,
        )
        for benchmark, method in names
    ]
    entitle(groups)
    assert [(group.benchmark_title, group.title) for group in groups] == list(names.values())
    assert [*map(rounded_count, (12, 999_600, 4_140_000, None))] == ["12", "1M", "4.14M", "-"]


@pytest.fixture(scope="module")
def runs(tiny_root, tmp_path_factory):
    tiny = Tiny(tiny_root, tmp_path_factory.mktemp("papers"))
    for number, words in enumerate([("folder_split",), ("folder_split", "lump"), ("simsiam", "finetune"), ()]):
        for seed in (0, 1):
            tiny.train(*words, f"seed={seed}", name=f"all/{number}-{seed}")
    return tiny.folder / "all"


def test_a_file_renames_and_orders_rows_and_benchmarks(runs, capsys):
    text = "# ours last\r\nfolder_split: Pets\r\nsimsiam+lump:\r\nsimsiam: 'Fine-tuning: 100%'\r\nsimsam: X\r\n"
    Path("names.yaml").write_text(text, encoding="utf-16")
    header, _, *lines = report(capsys, runs, "--names", "names.yaml", "--format", "markdown").splitlines()
    assert header.index("Pets") < header.index("folder_seq")
    assert [line.split(" | ")[0][2:] for line in lines[:2]] == ["SimSiam + LUMP", "Fine-tuning: 100%"]
    Path("names.yaml").write_text("simsiam+lump: X\nsimsiam: X\n")
    assert main(["report", str(runs), "--names", "names.yaml"]) == 2


def test_tables_show_the_backward_passes(runs, capsys):
    by_method = {(one["benchmark"], one["method"].split()[0]): one for one in rows(capsys, runs)}
    assert float(by_method["folder_split", "simsiam"]["backward_crops"]) == 42 * 2 * 2  # images, epochs and views
    assert "| 168 |" in report(capsys, runs, "--format", "markdown")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_the_latex_compiles_with_its_label_and_fits_the_page(runs, capsys, packages):
    Path("names.yaml").write_text(r"simsiam+lump: '[*] \end{table} 50% & $_^~#'")
    table = report(capsys, runs, "--format", "latex", "--label", "tab:main", "--names", "names.yaml", "--transfer")
    assert all(text in table for text in (r"\textbf{", "all-class kNN on the test images, k=3", "over 2 seeds"))
    Path("a.tex").write_text(
        rf"\documentclass[twocolumn]{{article}}\usepackage{{{packages}}}\begin{{document}}a{table}\end{{document}}"
    )
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "a.tex"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert r"\newlabel{tab:main}{{1}" in Path("a.aux").read_text()
    assert bool(re.search(r"Overfull \\hbox \(\d{3}", done.stdout)) == (packages == "booktabs")


def test_figures_fit_a_column_and_embed_truetype_fonts(runs, capsys):
    report(capsys, runs, "--plots", "a.pdf", "--against", "backward")
    pdf = Path("a.pdf").read_bytes()
    assert re.findall(rb"/MediaBox \[ 0 0 (\d+)", pdf) == [b"234"] * 2  # 3.25 inches
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf
