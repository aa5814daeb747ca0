import re

import pytest
import torch
import torchvision
from torch import nn

from tests.tiny import CHECKOUT, PRECISE, assert_same_run, losses
from ucl_dist.config.schema import Model
from ucl_dist.engine.learner import Learner
from ucl_dist.experiments.loading import load_config
from ucl_dist.experiments.registry import Registry
from ucl_dist.models.backbones import check_backbone
from ucl_dist.models.resnet import ResNet
from ucl_dist.runtime.errors import UserError


@pytest.mark.parametrize("stem", ["imagenet", "cifar"])
def test_the_resnet_is_torchvisions(stem):
    ours, theirs = ResNet(Model(stem=stem)), torchvision.models.resnet18()
    theirs.fc = nn.Identity()
    if stem == "cifar":
        theirs.conv1, theirs.maxpool = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity()
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(3, 3, 40, 40)
    torch.testing.assert_close(ours(x), theirs(x))


def test_imais_projector_has_three_layers():
    layers = Learner(load_config(["cifar10_seq"]), Registry(), 10, 10).objective.projector.layers
    assert [type(layer).__name__[0] for layer in layers] == list("LBRLBRL")
    assert [tuple(layer.weight.shape) for layer in layers[::3]] == [(4096, 512), (4096, 4096), (1024, 4096)]


def test_all_methods_start_from_one_backbone(tiny):
    first, *others = (
        Learner(tiny.config(*words), Registry(), 6, 3) for words in (["mcc"], ["folder_split", "byol", "atd"])
    )
    assert all(
        torch.equal(first.backbone.layer4[0].conv1.weight, other.backbone.layer4[0].conv1.weight) for other in others
    )


@pytest.mark.parametrize(("name", "width"), [("efficientnet_b0", 1280), ("googlenet", 1024), ("convnext_tiny", 768)])
@pytest.mark.filterwarnings("ignore:The default weight initialization")
def test_torchvisions_networks_lose_their_heads_and_their_randomness(name, width):
    spec = Model(backbone=f"torchvision/{name}")
    assert check_backbone(Registry().backbone(spec).build(spec), name, 32) == (width, False)


@pytest.mark.xdist_group("pool")
def test_a_timm_network_with_its_own_batch_norm_runs_distributed(tiny, pool):
    pytest.importorskip("timm")
    words = [
        "folder_split",
        "model.backbone=timm/test_efficientnet",
        *PRECISE,
        "stream.epochs=1",
        "data.size=32",
    ]
    words += ["stream.per_task=5"]
    assert_same_run(tiny.train(*words), tiny.train(*words, name="three", on=pool(3)), exact=False)


class Centred(nn.Module):
    def forward(self, x):
        return (x - x.mean(0)).flatten(1)


@pytest.mark.parametrize(
    ("network", "reason"),
    [
        (nn.Sequential(nn.Flatten(), nn.RReLU()), "random by other means"),
        (Centred(), "mixes images"),
        (nn.Identity(), "one tensor of features"),
        (nn.Linear(7, 3), "8 px, by data.size"),
        (nn.BatchNorm2d(3, momentum=None), "without a momentum"),
    ],
)
def test_a_backbone_that_would_depend_on_the_ranks_is_refused(network, reason):
    with pytest.raises(UserError, match=reason):
        check_backbone(network, "mine", 8)


@pytest.fixture
def plugin(tmp_path):
    """All the Python on the page about extending, as one file."""
    blocks = re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs" / "extending.md").read_text(), re.S)
    (tmp_path / "mine.py").write_text("\n".join(blocks))
    return tmp_path / "mine.py"


@pytest.mark.xdist_group("pool")
@pytest.mark.parametrize("keys", [["strategies.pfr.weight=2"], ["objective.name=spread", "model.backbone=two_convs"]])
def test_the_documented_plug_ins_run_distributed_and_resume(tiny, pool, plugin, keys):
    words = ["folder_split", *PRECISE, f"plugins=[{plugin}]"]
    alone = tiny.train(*words, *keys)
    assert losses(alone) != losses(tiny.train(*words, name="plain"))
    tiny.train(*words, *keys, "train.stop_after=8", name="three", on=pool(3))
    assert_same_run(alone, tiny.train(*words, *keys, name="three", on=pool(3)), exact=False)


def test_an_edited_plug_in_is_another_experiment(tiny, plugin):
    words = ["folder_split", f"plugins=[{plugin}]", "strategies.pfr={}", "train.stop_after=1"]
    tiny.train(*words)
    plugin.write_text(plugin.read_text().replace("256", "128"))
    with pytest.raises(UserError, match="its source was edited"):
        tiny.train(*words)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "defines none"),
        ("1 / 0", "ZeroDivisionError"),
        ("STRATEGIES = {'mine': int}", "subclass of Strategy"),
        ("STRATEGIES = {'none': int}", "is taken"),
    ],
)
def test_a_faulty_plug_in_is_named(tiny, tmp_path, source, message):
    (tmp_path / "bad.py").write_text(source)
    with pytest.raises(UserError, match=message):
        tiny.config("plugins=[bad.py]")
