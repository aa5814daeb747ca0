"""A ResNet-18's features of a folder of classes, with a DataLoader, and in mixed precision on a GPU."""

import os

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
WORKERS = len(os.sched_getaffinity(0))
HALF = torch.bfloat16 if GPU and torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
NORMALISED = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
torch.backends.cudnn.benchmark = True


def placed(network: nn.Module) -> nn.Module:
    return network.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]


def saved_network(file: str) -> nn.Module:
    import timm
    from safetensors.torch import load_file

    network = timm.create_model("resnet18", num_classes=0)
    network.load_state_dict(load_file(file))
    return placed(network)


def central_crops(folder: str, size: int) -> ImageFolder:
    resize = transforms.Resize(round(size / 0.875))
    return ImageFolder(folder, transforms.Compose([resize, transforms.CenterCrop(size), *NORMALISED]))


@torch.no_grad()
def features(network: nn.Module, images: ImageFolder) -> Tensor:
    network.eval()
    loader = DataLoader(images, 256, num_workers=WORKERS, pin_memory=GPU, multiprocessing_context="fork")
    with torch.autocast(DEVICE, HALF, enabled=GPU):
        return torch.cat([network(crops.to(DEVICE, non_blocking=True)).float() for crops, _ in loader])


def knn(bank: Tensor, labels: list[int], queries: Tensor, k: int = 200, temperature: float = 0.1) -> Tensor:
    bank = F.normalize(bank)
    voters = torch.tensor(labels, device=DEVICE)
    predictions = []
    for chunk in F.normalize(queries).split(1024):
        cosines, rows = (chunk @ bank.T).topk(min(k, len(bank)))
        votes = chunk.new_zeros(len(chunk), max(labels) + 1)
        predictions.append(votes.scatter_add_(1, voters[rows], (cosines / temperature).exp()).argmax(1))
    return torch.cat(predictions).cpu()


def accuracy(predictions: Tensor, labels: list[int]) -> float:
    return 100 * float((predictions == torch.tensor(labels)).double().mean())
