"""The docs' `sh` blocks run as written. Commands in plain blocks need data or Slurm, and must at least load."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import safetensors.torch

from tests.images import write_image
from tests.tiny import CHECKOUT
from ucl_dist.cli import main, parse
from ucl_dist.config.data import Data
from ucl_dist.config.presets import PRESETS, kind
from ucl_dist.data.shards.status import resolve_loader
from ucl_dist.experiments.grid import expand
from ucl_dist.experiments.registry import Registry

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
TUTORIALS = list((CHECKOUT / "docs").glob("tutorial-*.md"))  # test_tutorials.py runs these


def blocks(page, language):
    return [text for tag, text in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M) if tag == language]


def commands(page, language):
    lines = "".join(blocks(page, language)).replace("\\\n", " ").replace("python launch/slurm.py", "ucl-dist submit")
    return [shlex.split(line, comments=True)[1:] for line in lines.splitlines() if line.startswith("ucl-dist ")]


@pytest.mark.parametrize("page", [page for page in PAGES if page not in TUTORIALS], ids=lambda page: page.name)
def test_a_pages_commands_work(page, without_reports):
    python = "\n".join(blocks(page, "python"))
    Path("mine.py").write_text(python)
    write_image(Path("preview.png"), 0)
    for i in range(10):
        write_image(Path("pets", f"{'cd'[i % 2]}_{i}.png"), i)
    for words in commands(page, "sh"):
        assert main(words) == (2 if words[0] == "build" and resolve_loader(Data()) == "direct" else 0), words
    runpy.run_path("mine.py")
    safetensors.torch.save_file({}, "ours.safetensors")
    for words in commands(page, ""):
        options = parse(words)
        needs_a_model = any(re.match(r"model\.backbone=(?!timm/|torchvision/).*/", word) for word in words)
        if hasattr(options, "grid") and (options.config or options.grid) and not needs_a_model:
            assert expand(options.config, options.overrides, options.grid, options.seeds[:1])


def test_every_method_and_protocol_is_described():
    methods = [name for name in PRESETS if kind(name) == "methods"]
    for page, names in (("methods.md", methods), ("results.md", Registry().names("PROTOCOLS"))):
        text = (CHECKOUT / "docs" / page).read_text()
        assert [name for name in names if not re.search(f"`(-c )?{name}[`.]", text)] == []


def test_the_config_reference_is_the_codes():
    reference = runpy.run_path(str(CHECKOUT / "tools" / "config_reference.py"))["reference"]
    assert (CHECKOUT / "docs" / "config.md").read_text() == reference() + "\n", "run `make docs`"
