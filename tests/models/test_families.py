"""A small member of every family that the docs name takes a grouped step, at another size than its own."""

import copy
import re

import pytest
import torch

from tests.tiny import CHECKOUT, PRECISE, assert_same_run
from ucl_dist.config.schema import Model, Train
from ucl_dist.engine.batchnorm import GroupedBatchNorm, Groups
from ucl_dist.engine.embedder import evaluating
from ucl_dist.engine.learner import place
from ucl_dist.engine.ranks import Ranks
from ucl_dist.experiments.registry import Registry
from ucl_dist.models.backbones import build_backbone, check_backbone
from ucl_dist.models.description import Network
from ucl_dist.runtime.errors import UserError

pytest.importorskip("timm")
THIN = {"depths": [1, 1, 1, 1]}
MEMBERS = {
    "ResNet": ["timm/test_resnet", "torchvision/resnet18"],
    "RegNet": ["timm/regnety_002", "torchvision/regnet_x_400mf"],
    "DenseNet": [("timm/densenet121", {"block_config": [1, 1, 1, 1]})],
    "EfficientNet": ["timm/test_efficientnet", "torchvision/efficientnet_b0"],
    "MobileNet": ["timm/mobilenetv3_small_050", "torchvision/mobilenet_v3_small"],
    "ShuffleNet": ["torchvision/shufflenet_v2_x0_5"],
    "SqueezeNet": ["torchvision/squeezenet1_1"],
    "GoogLeNet": [("torchvision/googlenet", {"init_weights": False})],
    "ConvNeXt": ["timm/test_convnext"],
    "NFNet": ["timm/test_nfnet"],
    "BiT": [("timm/resnetv2_50x1_bit", {"channels": [128] * 4})],
    "ViT": ["timm/test_vit"],
    "DeiT": [("timm/deit_tiny_distilled_patch16_224", {"depth": 1})],
    "Swin": [("timm/swin_tiny_patch4_window7_224", THIN)],
    "LeViT": [("timm/levit_128s", {"depth": [1, 1, 1]})],
    "EfficientViT": ["timm/efficientvit_m0", "timm/efficientvit_b0"],
    "MLP-Mixer": ["timm/mixer_s32_224"],
}
CASES = [case if isinstance(case, tuple) else (case, {}) for cases in MEMBERS.values() for case in cases]


def built(name, arguments, size=64):
    spec = Model(backbone=name, args=arguments)
    return build_backbone(Registry().backbone(spec), Network(model=spec, size=size)).train()


def test_the_docs_name_these_families():
    [line] = re.findall(r"is tested: (.*?)\.\s", (CHECKOUT / "docs" / "backbones.md").read_text(), re.S)
    assert set(re.split(r",\s+|\s+and\s+", line)) == set(MEMBERS)


@pytest.mark.parametrize(("name", "arguments"), CASES, ids=[name for name, _ in CASES])
def test_two_groups_in_one_pass_are_two_passes(name, arguments):
    network = built(name, arguments)
    assert check_backbone(network, name, 64).width != 1000
    apart = copy.deepcopy(network).double()
    place(network, torch.device("cpu"), torch.float64)
    crops = torch.randn(5, 3, 64, 64, dtype=torch.float64)
    with GroupedBatchNorm(Groups([3, 2], [3, 2], Ranks(Train(device="cpu")))):
        together = network(crops.contiguous(memory_format=torch.channels_last))
    together.square().sum().backward()
    with torch.no_grad():
        torch.testing.assert_close(together, torch.cat([apart(group) for group in crops.split([3, 2])]))


@pytest.mark.xdist_group("pool")
@pytest.mark.parametrize("keys", [["timm/test_nfnet"], ["timm/levit_128s", "model.args.depth=[1,1,1]"]], ids=str)
def test_batch_norm_of_weights_and_of_tokens_is_the_same_on_three_ranks(tiny, pool, keys):
    words = ["folder_split", f"model.backbone={keys[0]}", *keys[1:], *PRECISE, "data.size=32", "stream.epochs=1"]
    words += ["stream.per_task=5", "data.tasks=2", "stream.repeats=1"]
    assert_same_run(tiny.train(*words), tiny.train(*words, name="three", on=pool(3)), exact=False)


def test_what_a_network_caches_in_evaluation_does_not_outlast_its_weights():
    network, crops = built("timm/levit_128s", {"depth": [1, 1, 1]}), torch.randn(2, 3, 64, 64)
    with torch.no_grad():
        with evaluating(network):
            network(crops)
        for weight in network.parameters():
            weight.add_(torch.randn_like(weight) / 10)
        fresh = copy.deepcopy(network).train().eval()
        with evaluating(network):
            torch.testing.assert_close(network(crops), fresh(crops))


def test_arguments_keep_their_types_and_wrong_ones_are_named(tiny):
    words = [
        "model.backbone=timm/test_vit",
        "model.args.patch_size=4",
        "model.args.qkv_bias=false",
        "model.args.global_pool=avg",
    ]
    assert tiny.config(*words).model.args == {"patch_size": 4, "qkv_bias": False, "global_pool": "avg"}
    with pytest.raises(UserError, match="resnet18 takes none"):
        tiny.config("model.args.x=1")
    with pytest.raises(UserError, match="nonsense"):
        built("timm/test_vit", {"nonsense": 1})
