from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats

from tests.strategies.test_authors import normal
from ucl_dist.augmentations.cutout import Cutout
from ucl_dist.config.views import Views
from ucl_dist.data.views.draws import Draws
from ucl_dist.runtime.errors import UserError

MINE = """
import torch
from ucl_dist.data.views.augmentation import Augmentation

class Bands(Augmentation):
    def __call__(self, crops, draws, views):
        crops[:, :, 0] = draws.uniform("centres", 1, 1)
        return crops

class Careless(Augmentation):
    mixes: bool = False

    def __call__(self, crops, draws, views):
        return crops.flip(0) if self.mixes else crops + torch.rand(())

AUGMENTATIONS = {"bands": Bands, "careless": Careless}
"""


def test_draws_are_uniform_independent_and_each_crops_own():
    draws = Draws(torch.arange(300), "one")
    values = draws.uniform("a", 100)
    assert stats.kstest(values.flatten(), "uniform").pvalue > 0.01
    assert stats.kstest(draws.normal("a", 100).flatten(), "norm").pvalue > 0.01
    others = (
        draws.uniform("b", 100),
        Draws(torch.arange(300), "two").uniform("a", 100),
        values.roll(1, 0),
        values.roll(1, 1),
    )
    assert max(abs(np.corrcoef(values.flatten(), other.flatten())[0, 1]) for other in others) < 0.02
    assert torch.equal(Draws(torch.tensor([7, 2]), "one").uniform("a", 100), values[[7, 2]])


def cut(side, holes):
    """Crops of 10 px, the centres of their holes, and a sum over what is left."""
    crops, centres = normal(0, 40, 3, 10, 10), np.random.default_rng(1).integers(10, size=(40, holes, 2, 1))
    draws = SimpleNamespace(uniform=lambda *_: torch.tensor(centres + 0.5) / 10)
    return crops, centres, float((Cutout(side=side, holes=holes)(crops, draws, Views(mean=(0, 0, 0))) * crops).sum())


@pytest.mark.parametrize(("side", "holes", "expected"), [(0.5, 1, 10367.179718097137), (0.4, 3, 7738.068170997235)])
def test_cutout_takes_its_authors_pixels(side, holes, expected):
    """The figures are from github.com/uoguelph-mlrg/Cutout at 287f934ea5fa, with these centres."""
    assert cut(side, holes)[2] == pytest.approx(expected, rel=1e-12)


def first_crops(tiny, *words):
    """As [images, views, 3, size, size]."""
    Path("mine.py").write_text(MINE)
    with tiny.trainer("mcc", "plugins=[mine.py]", "train.precision=fp64", *words) as run:
        step = run.run()
        return step.batch([step.crops["main"]]).pixels[0].unflatten(0, (5, 4))


def test_an_augmentation_changes_no_other_draw(tiny):
    plain, holed, both = first_crops(tiny), first_crops(tiny, "cutout"), first_crops(tiny, "bands", "cutout")
    is_hole = holed == 0
    assert 0.1 < is_hole.double().mean() < 0.25
    assert len(is_hole.flatten(0, 1).unique(dim=0)) > 15
    torch.testing.assert_close(holed[~is_hole], plain[~is_hole])
    assert torch.equal(both[..., 1:, :], holed[..., 1:, :])
    assert not torch.allclose(both, holed)


def test_a_group_of_views_has_its_own_augmentations(tiny):
    groups = "views.groups={a: {first: 1, augmentations: {cutout: null}}, b: {first: 2}, c: {first: 3, augmentations: "
    holes = (first_crops(tiny, "cutout", groups + "{cutout: {side: 0.125}}}}") == 0).sum((2, 3, 4)).amax(0) / 3
    assert holes.tolist() == [64, 0, 64, 4]


def test_an_augmentation_and_its_options_are_part_of_a_run(tiny):
    words = [
        (),
        ("cutout",),
        ("cutout", "views.augmentations.cutout.holes=2"),
        ("cutout", "views.augmentations.cutout=null"),
    ]
    runs = [tiny.train(*own, "train.stop_after=0", name=None) for own in words]
    assert len({run.path for run in runs}) == 3
    assert [run.identity().method for run in runs[:2]] == ["mcc+replay", "mcc+replay+cutout"]
    with pytest.raises(UserError, match=r"views\.augmentations\.cutout\.side"):
        tiny.config("views.augmentations.cutout.side=2")


@pytest.mark.parametrize("mixes", ["false", "true"])
def test_one_that_would_depend_on_the_ranks_is_refused(tiny, mixes):
    with pytest.raises(UserError, match="other pixels when it is alone"):
        first_crops(tiny, f"views.augmentations.careless.mixes={mixes}")
