"""Every objective learns features that depend more on the picture, and less on the colours that it is shown in."""

import pytest
import torch
import torch.nn.functional as F
from torchvision.transforms import ColorJitter
from torchvision.transforms.functional import to_pil_image

import ucl_dist
from tests.tiny import Tiny
from ucl_dist.experiments.registry import Registry

KEYS = [
    *("data.size=8", "model.width=8", "stream.per_task=16", "stream.batch=16", "stream.epochs=80"),
    *(
        "views.area=[1,1]",
        "views.ratio=[1,1]",
        "views.flip=0",
        "views.jitter=1",
        "views.grayscale=0",
        "views.solarise=0",
    ),
    *("views.brightness=0.7", "views.contrast=0.2", "views.saturation=0.2", "views.hue=0.02", "eval.k=1"),
]
KEYS += ["optimizer.name=adamw", "optimizer.lr=0.005"]
# So few steps need faster averages than the papers'.
RECIPES = {
    # Its loss alone, from random weights: tests/workflows/test_updates.py has the map and the verdict.
    "adapt": "adapt update.enabled=false model.whitening=false model.trained_blocks=null model.frozen_statistics=false "
    "optimizer.relative_lr=null",
    "byol": "byol objective.momentum=0.8",
    "moco": "moco objective.momentum=0.8 objective.queue=16",
    "emp_ssl": "emp_ssl objective.weight=10",
    "cmp_byol": "byol cmp objective.momentum=0.8",
    "dino": "dino objective.momentum=0.9 objective.frozen_steps=0 optimizer.head_lr=2e-4 "
    "views.groups.second.solarise=0 views.groups.local.area=[1,1]",
}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    torch.manual_seed(0)
    jitter = ColorJitter(0.7, 0.2, 0.2, 0.02)
    for number in range(16):
        picture = to_pil_image(0.3 + 0.15 * torch.rand(3, 1, 1) + 0.1 * torch.rand(1, 4, 4)).resize((8, 8))
        for folder, count in ("stream", 1), ("labelled/train", 1), ("labelled/test", 8):
            place = root / folder / (str(number) if "labelled" in folder else "all")
            place.mkdir(parents=True, exist_ok=True)
            for i in range(count):
                (jitter(picture) if "labelled" in folder else picture).save(place / f"{number}-{i}.png")
    return root


def explained(run, task, pictures):
    """The share of the unit features' variance that lies between the pictures."""
    encoder = ucl_dist.load_encoder(run.path, task)
    features = F.normalize(encoder(encoder.preprocess(sorted(pictures.glob("labelled/test/*/*")))), dim=1)
    between = features.unflatten(0, (16, 8)).mean(1)
    return float(between.var(0, correction=0).sum() / features.var(0, correction=0).sum())


@pytest.mark.xdist_group("learning")
@pytest.mark.parametrize("name", [name for name in Registry().objectives if name != "mae"])  # which predicts colours
def test_an_objective_learns(pictures, tmp_path, name):
    labels = ["data.tasks=1"] if name == "supervised" else ["data.tasks=null", f"data.labelled={pictures}/labelled"]
    root = pictures / ("labelled" if name == "supervised" else "stream")
    run = Tiny(root, tmp_path).train("folder_split", *KEYS, *labels, *RECIPES.get(name, name).split())
    assert (run.identity()["objective.name"], run.results()["alarm"]) == (name, None)
    assert explained(run, "last", pictures) > explained(run, "untrained", pictures) + 0.07
