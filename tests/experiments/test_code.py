"""Code is part of a run's identity wherever it lies, and a release that changes no number keeps every run."""

from pathlib import Path
from unittest.mock import patch

import pytest

from ucl_dist.engine.trainer import Trainer
from ucl_dist.experiments import built_in_code
from ucl_dist.experiments.identity import experiment, identity_hash, superseded
from ucl_dist.experiments.loading import load_config
from ucl_dist.experiments.registry import Registry
from ucl_dist.objectives import simclr
from ucl_dist.strategies.der import DER

CHILD = """from ucl_dist.strategies.der import DER
class Child(DER):
    pass
STRATEGIES = {"child": Child}
"""
WITH_CHILD = ("simclr", "replay", "plugins=[child.py]", "strategies.child={}")


def identity(*words):
    presets, keys = [word for word in words if "=" not in word], [word for word in words if "=" in word]
    return experiment(load_config(["quickstart", *presets], keys))


def test_the_built_in_code_is_as_it_was_recorded():
    edited = built_in_code.edits(built_in_code.TEXTS).keys()
    registry = Registry()
    tables = {name: getattr(registry, name.lower()) for name in ("OBJECTIVES", "STRATEGIES", "POLICIES", "BACKBONES")}
    reached = [name for title, parts in tables.items() for name in parts if edited & set(registry.files(title, name))]
    assert not edited, (
        f"You have edited {', '.join(edited)}, so stored runs of {', '.join(reached)} are no longer found.\n"
        "1. If the edit changes any number, raise `revision` in the class that you corrected, for plug-ins that build "
        "on it, and in each of those parts whose numbers change.\n"
        "2. In any case, run `python tools/record_code.py`, and commit what it writes."
    )


@pytest.fixture
def edit():
    """Changes a file's text, as a process that starts after the edit would find it."""

    def forget():
        for cached in (built_in_code.code_digest, built_in_code._tree, built_in_code._imported_by):
            cached.cache_clear()

    def append(file, text):
        built_in_code.TEXTS[file] += text
        forget()

    Path("child.py").write_text(CHILD)
    with patch.dict(built_in_code.TEXTS), patch.dict(built_in_code.released()):
        yield append
    forget()


@pytest.mark.parametrize(
    ("file", "reached", "spared"),
    [
        ("strategies/lump.py", ("lump",), ("der",)),
        ("objectives/multi_crop.py", ("mcc_loo",), ("simclr",)),
        ("strategies/der.py", WITH_CHILD, ("simclr", "replay", "plugins=[child.py]")),
        ("strategies/distillation.py", ("simclr", "cassle", "stream.mode=offline"), ("simclr",)),
        ("strategies/centroids.py", ("simclr", "climb"), ("simclr", "cla_e")),
        ("policies/similarity.py", (), ("finetune",)),
        ("models/resnet.py", (), ("model.backbone=torchvision/resnet50",)),
    ],
)
def test_an_edit_is_another_run_of_the_parts_that_it_reaches_until_it_is_recorded(edit, file, reached, spared):
    before = identity(*reached), identity(*spared)
    edit(file, '\n# A comment.\n"""A docstring."""\n')
    assert identity(*reached) == before[0]
    hashes = {identity_hash(before[0])}
    for line in ("RATE = 0\n", "RATE = 1\n"):
        edit(file, line)
        hashes.add(identity_hash(identity(*reached)))
    assert (len(hashes), identity(*spared), superseded(before[0])) == (3, before[1], [])
    built_in_code.released()[file] = built_in_code.code_digest(file)
    assert identity(*reached) == before[0]


def test_a_subclass_keeps_its_released_hash_until_its_parent_is_corrected(edit):
    assert identity(*WITH_CHILD)["code of strategy child"] == "source e40c04af1ed5"  # as release 0.5 stored it
    with patch.object(DER, "revision", DER.revision + 1):
        assert identity(*WITH_CHILD)["code of strategy child"] != "source e40c04af1ed5"


@pytest.mark.parametrize(
    "change",
    [
        "from ucl_dist.objectives import simclr\nsimclr.nt_xent = lambda z, temperature: z.sum()",
        "from ucl_dist.objectives.simclr import SimCLR\nSimCLR.weights['der'] = 3",
        "from ucl_dist.engine.trainer import Trainer\nfor one in [Trainer]: setattr(one, 'step', print)",
    ],
)
def test_a_plug_in_that_patches_the_package_is_part_of_every_run_that_it_reaches(change, messages):
    plain = identity("simclr")
    Path("patch.py").write_text(f"{change}\nSTRATEGIES = {{}}  # {Path.cwd()}")
    with (
        patch.object(simclr, "nt_xent", simclr.nt_xent),
        patch.dict(simclr.SimCLR.weights),
        patch.object(Trainer, "step", Trainer.step),
    ):
        patched = identity("simclr", "plugins=[patch.py]")
        assert identity_hash(patched) != identity_hash(plain)
        assert identity("simclr") == patched  # as the next cell of a sweep would be
        assert "patch.py changes ucl_dist." in messages.text
    assert identity("simclr") == plain
