from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import stochastic_depth

from tests.tiny import PRECISE, assert_same_run, losses
from ucl_dist.models.backbones import check_backbone
from ucl_dist.models.dropout import Dropping, KeyedDropout
from ucl_dist.runtime.errors import UserError

PLUG_IN = """
from torch import nn

def dropping(spec):
    shared = nn.Dropout(0.2)
    layers = [[nn.Conv2d(n, 4, 3), nn.BatchNorm2d(4), nn.Dropout2d(0.2), nn.Tanh(), shared] for n in (3, 4, 4)]
    blocks = [nn.Sequential(*own) for own in layers]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(2), nn.Flatten(), shared)

BACKBONES = {"dropping": dropping}
"""
VIT = ("model.backbone=timm/test_vit", "model.args={patch_size: 4, depth: 2, drop_path_rate: 0.3, proj_drop_rate: 0.1}")


@pytest.mark.parametrize("drop", [lambda x: F.dropout(x, 0.3), lambda x: stochastic_depth(x, 0.3, "row")])
def test_masks_have_the_rate_and_are_independent_between_rows_calls_and_seeds(drop):
    def masks(seed, rows):
        with Dropping(seed, rows).seeded(), KeyedDropout(rows):
            return torch.stack([drop(torch.ones(len(rows), 2)) for _ in range(2)])

    rows = torch.arange(20_000)
    (first, second), (other, _) = masks(0, rows), masks(1, rows)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert float(first.mean()) == pytest.approx(1, abs=0.02)
    correlations = torch.corrcoef(torch.stack([first[:, 0], second[:, 0], other[:, 0], first[:, 0].roll(1)]))
    assert (correlations - torch.eye(4)).abs().max() < 0.03
    torch.testing.assert_close(masks(0, rows[[7, 3]])[1], second[[7, 3]])
    with KeyedDropout(None):
        torch.testing.assert_close(drop(torch.ones(9, 2)), torch.ones(9, 2))


@pytest.mark.xdist_group("pool")
@pytest.mark.parametrize(
    "network",
    [("plugins=[mine.py]", "model.backbone=dropping"), (*VIT, "dino", "cassle", "views.groups.local.size=8")],
    ids=["with BatchNorm", "DINO on a ViT"],
)
def test_dropout_depends_neither_on_the_ranks_nor_on_recomputation(tiny, pool, network):
    Path("mine.py").write_text(PLUG_IN)
    words = [word.replace("mine.py", str(Path("mine.py").absolute())) for word in network]
    words += ["folder_split", *PRECISE, "stream.epochs=1", "stream.per_task=10"]
    whole = tiny.train(*words)
    assert_same_run(whole, tiny.train(*words, "train.micro_batch=2", name="three", on=pool(3)), exact=False)
    if VIT[0] in words:
        without = tiny.train(*words, "model.args={drop_path_rate: 0, proj_drop_rate: 0}", name="without")
        assert losses(without)[0] != losses(whole)[0]


def test_dropout_that_cannot_be_keyed_by_row_is_refused():
    class Transposed(nn.Module):
        def forward(self, crops):
            return F.dropout(crops.flatten(1).T.contiguous()).T

    with pytest.raises(UserError, match="first dimension"):
        check_backbone(Transposed(), "mine", 8)
