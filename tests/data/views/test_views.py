from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp
from torchvision.transforms import InterpolationMode, RandomResizedCrop
from torchvision.transforms.v2 import functional as TF

from tests.images import picture
from ucl_dist.config.views import Views
from ucl_dist.data.sources.folders import images_in
from ucl_dist.data.views import render as module
from ucl_dist.data.views.pixels import pack
from ucl_dist.data.views.recipes import DRAWS, central_recipes, random_recipes
from ucl_dist.data.views.render import render

CPU = torch.device("cpu")
GPU = torch.device("cuda")
on_each_device = pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str)
PLAIN = {"mean": (0, 0, 0), "std": (1, 1, 1)}
NOTHING = {"flip": 0, "jitter": 0, "grayscale": 0}
EVERYTHING = {"jitter": 0.8, "hue": 0.5, "blur": 0.4, "solarise": 0.3}
TOLERANCE = 1e-4  # of the range 0 to 1, against torchvision on float tensors


def torchvision_crop(image, recipes, i, views, size):
    x = TF.resized_crop(image, *recipes.box[i].tolist(), [size, size], InterpolationMode(views.interpolation), True)
    x = x.clamp(0, 1) if isinstance(x, torch.Tensor) else x
    x = TF.horizontal_flip(x) if recipes.flip[i] else x
    for op in recipes.order[i] if recipes.jitter[i] else []:
        x = [TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue][op](
            x, float(recipes.amount[i, op])
        )
    x = TF.rgb_to_grayscale(x, 3) if recipes.grayscale[i] else x
    if recipes.sigma[i]:
        x = TF.gaussian_blur(x, [2 * min(views.blur_radius, size - 1) + 1] * 2, [float(recipes.sigma[i])] * 2)
    if recipes.solarise[i]:
        x = TF.solarize(x, 0.5 if isinstance(x, torch.Tensor) else 128)
    return TF.normalize(x if isinstance(x, torch.Tensor) else TF.pil_to_tensor(x) / 255, views.mean, views.std)


def make(arrays, views, size, each=4, seed=0, device=CPU, dtype=torch.float32, at_once=None):
    """By the operators on a CPU, and by the kernels on a GPU, with no way back to the operators."""
    images = pack(arrays, device)[np.arange(len(arrays)).repeat(each)]
    recipes = random_recipes(np.random.default_rng(seed).random((len(arrays) * each, DRAWS)), images, views)
    if device == CPU:
        return render(images, recipes, views, size, dtype, at_once), recipes
    crops = torch.empty(len(arrays) * each, size, size, 3, dtype=dtype, device=device)
    module.fill_by_kernels(crops, images, recipes, views, at_once or len(crops))
    return crops.cpu().permute(0, 3, 1, 2), recipes


def largest_error(arrays, views, size, each=4, seed=0, device=CPU):
    crops, recipes = make(arrays, views, size, each, seed, device)
    floats = [torch.tensor(array).permute(2, 0, 1) / 255 for array in arrays]
    expected = torch.stack([torchvision_crop(floats[i // each], recipes, i, views, size) for i in range(len(crops))])
    return float((crops - expected).abs().max())


def noise(seed, height, width):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


@on_each_device
@given(
    sides=st.lists(st.tuples(st.integers(1, 90), st.integers(1, 90)), min_size=1, max_size=3),
    size=st.integers(8, 40),
    interpolation=st.sampled_from(["bilinear", "bicubic"]),
    seed=st.integers(0, 99),
)
def test_resized_crops_of_any_image_match_torchvision(device, sides, size, interpolation, seed):
    views = Views(**{**PLAIN, **NOTHING, "flip": 0.5}, area=(0.05, 1), interpolation=interpolation)
    assert largest_error([noise(seed, *side) for side in sides], views, size, seed=seed, device=device) < TOLERANCE


@on_each_device
@pytest.mark.parametrize(
    "keys",
    [
        *(
            {"jitter": 1, "brightness": 0, "contrast": 0, "saturation": 0, "hue": 0, name: 0.5}
            for name in ("brightness", "contrast", "saturation", "hue")
        ),
        *({name: 1} for name in ("grayscale", "blur", "solarise")),
        {
            **EVERYTHING,
            "flip": 0.5,
            "grayscale": 0.2,
            "mean": (0.4, 0.5, 0.6),
            "std": (1, 2, 3),
            "interpolation": "bicubic",
        },
    ],
    ids=str,
)
def test_each_operation_matches_torchvision(keys, device):
    gray = np.full((20, 20, 3), 90, np.uint8)
    arrays = [noise(0, 32, 32), picture(1, 50, 70), gray, 0 * gray, 255 * (noise(2, 9, 9) > 128).astype(np.uint8)]
    views = Views(**{**PLAIN, **NOTHING, **keys})
    assert largest_error(arrays, views, 24, 16, device=device) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float16, 1e-3)], ids=str)
def test_the_kernels_work_in_the_runs_precision_and_in_the_tiles_of_a_real_gpu(dtype, tolerance):
    from ucl_dist.data.views import kernels

    arrays, views = [noise(0, 32, 32), picture(1, 50, 70)], Views(**EVERYTHING, blur_radius=2)
    with patch.dict(kernels.TILE, CROPS=1, PIXELS=512):
        crops, _ = make(arrays, views, 24, device=GPU, dtype=dtype)
    assert (crops - make(arrays, views, 24, dtype=torch.float64)[0]).abs().max() < tolerance


@pytest.mark.gpu
@pytest.mark.parametrize("fault", [None, "wrong", "broken"])
def test_kernels_that_fail_on_this_gpu_give_way_to_the_operators(fault, messages):
    from ucl_dist.data.views import kernels

    def faulty(result, *others):
        if fault == "broken":
            raise RuntimeError("Failed to find C compiler.")
        right(result, *others)
        result[-1, 0, 0] += 0.1 * (fault == "wrong")

    arrays, views, right = [noise(0, 32, 32)] * 20, Views(**EVERYTHING), kernels.fill
    expected, recipes = make(arrays, views, 16, each=1)
    with (
        patch("torch.utils._triton.has_triton", return_value=True),
        patch.dict(module._kernels_work, clear=True),
        patch.object(kernels, "fill", side_effect=faulty) as fill,
    ):
        crops = render(pack(arrays, GPU), recipes, views, 16, torch.float32)
    torch.testing.assert_close(crops.cpu(), expected, atol=TOLERANCE, rtol=0)
    assert fill.call_count == (1 if fault else 2)
    assert ("kernels do not work here" in messages.text) == bool(fault)


@on_each_device
def test_real_photographs_match_torchvision_on_tensors_and_on_pillow(real, device):
    pictures = [
        Image.open(path).convert("RGB")
        for path in images_in(real("imagenet100") / "train")[:: 400 if device == CPU else 1600]
    ]
    arrays, views = (
        [np.asarray(image) for image in pictures],
        Views(**PLAIN, **EVERYTHING, area=(0.25, 0.25), interpolation="bicubic"),
    )
    for size in (32, 224) if device == CPU else (64,):  # Triton's interpreter is slow
        assert largest_error(arrays, views, size, device=device) < TOLERANCE
    # Pillow rounds to 8 bits after every operation.
    crops, recipes = make(arrays, views, size, device=device)
    expected = torch.stack([torchvision_crop(pictures[i // 4], recipes, i, views, size) for i in range(len(crops))])
    assert (crops - expected).abs().mean() < 2 / 255


@pytest.mark.parametrize("shape", [(60, 80), (10, 200)])
def test_boxes_have_torchvisions_distribution(shape):
    images, views = pack([noise(0, *shape)], CPU)[np.zeros(3000, int)], Views()
    ours = random_recipes(np.random.default_rng(0).random((3000, DRAWS)), images, views).box
    torch.manual_seed(0)
    theirs = np.array(
        [RandomResizedCrop.get_params(torch.empty(3, *shape), views.area, views.ratio) for _ in range(3000)]
    )
    assert all(ks_2samp(ours[:, i], theirs[:, i]).pvalue > 0.01 for i in range(4))


def test_the_papers_cifar_crops_are_16_pixels_with_the_papers_chances():
    from ucl_dist.experiments.loading import load_config

    images, views = pack([noise(0, 32, 32)], CPU)[np.zeros(20_000, int)], load_config(["cifar10_seq"]).views
    recipes = random_recipes(np.random.default_rng(0).random((20_000, DRAWS)), images, views)
    assert np.unique(recipes.box[:, 2:]).tolist() == [16]
    assert np.unique(recipes.box[:, :2]).tolist() == list(range(17))
    chances = [recipes.flip, recipes.jitter, recipes.grayscale, recipes.sigma > 0, recipes.solarise]
    np.testing.assert_allclose(np.mean(chances, axis=1), [0.5, 0.8, 0.2, 0.1, 0.1], atol=0.01)
    assert abs(np.corrcoef(chances) - np.eye(5)).max() < 0.03
    np.testing.assert_allclose(
        [recipes.amount.min(0), recipes.amount.max(0)], [[0.6] * 3 + [-0.2], [1.4] * 3 + [0.2]], atol=0.001
    )
    assert len(np.unique(recipes.order, axis=0)) == 24


@on_each_device
def test_a_crop_does_not_depend_on_the_others_in_its_batch(device):
    arrays, views = [noise(0, 30, 40), picture(1, 90, 20)], Views(**EVERYTHING)
    together, _ = make(arrays, views, 16, each=20, device=device)
    torch.testing.assert_close(make(arrays, views, 16, each=20, device=device, at_once=7)[0], together)
    assert len(together.flatten(1).unique(dim=0)) == 40


@pytest.mark.parametrize("shape", [(32, 32), (75, 100), (101, 40)])
def test_evaluation_sees_the_central_square(shape):
    array, views = noise(0, *shape), Views(**PLAIN)
    images = pack([array], CPU)
    square = TF.center_crop(torch.tensor(array).permute(2, 0, 1) / 255, [round(0.875 * min(shape))] * 2)
    ours = render(images, central_recipes(images, 0.875), views, 28, torch.float32)[0]
    torch.testing.assert_close(ours, TF.resize(square, [28, 28]), atol=TOLERANCE, rtol=0)


def test_rendering_leaves_the_images_as_they_are():
    images, views = pack([noise(0, 16, 16)], CPU), Views(**EVERYTHING)
    before = images.pixels.clone()
    render(images, replace(central_recipes(images, 1), solarise=np.ones(1, bool)), views, 16, torch.float32)
    assert torch.equal(images.pixels, before)
