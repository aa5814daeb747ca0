import pytest
import torch
import torchvision

from ucl_dist.models.blocks import blocks, freeze_all_but_last


@pytest.mark.parametrize(
    ("name", "count", "first_trained"),
    [
        ("timm/resnet18", 8, "layer4.0.conv1.weight"),
        ("timm/vit_small_patch14_dinov2", 12, "blocks.10.norm1.weight"),
        ("timm/convnext_tiny", 18, "stages.3.blocks.1.gamma"),
        ("timm/swin_tiny_patch4_window7_224", 12, "layers.3.blocks.0.norm1.weight"),
        ("torchvision/efficientnet_b0", 16, "features.6.3.block.0.0.weight"),
        ("torchvision/vgg11", 11, "classifier.3.weight"),
    ],
)
def test_the_last_two_blocks_and_all_that_follows_them_train(name, count, first_trained):
    family, _, name = name.partition("/")
    build = pytest.importorskip("timm").create_model if family == "timm" else torchvision.models.get_model
    with torch.device("meta"):
        network = build(name)
    freeze_all_but_last(network, 2)
    names = [name for name, _ in network.named_parameters()]
    trained = [name for name, weight in network.named_parameters() if weight.requires_grad]
    assert (len(blocks(network)), trained) == (count, names[names.index(first_trained) :])
