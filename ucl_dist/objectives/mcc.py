"""Multi-Crop Contrast (Imai et al., 2024), and our variant that leaves the anchor out of its positive."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ucl_dist.config.section import Positive
from ucl_dist.objectives.multi_crop import MultiCrop, MultiCropOptions


class MCCOptions(MultiCropOptions):
    temperature: Positive = 0.07
    """The softmax's temperature."""


def multi_crop_contrast(z: Tensor, temperature: float, leave_one_out: bool = False) -> Tensor:
    """mean over n, i of -log softmax_j(z[i, n] . m_j / temperature)[i], where m_j = norm(mean_n z[j, n]).

    With `leave_one_out`, the positive m_i is the normalised mean of the image's other views.
    """
    total = z.sum(1)
    logits = z @ F.normalize(total, dim=-1).T  # [images, views, images]
    own = torch.eye(len(z), dtype=torch.bool, device=z.device)[:, None]
    if leave_one_out:
        positives = (z * F.normalize(total[:, None] - z, dim=-1)).sum(-1, keepdim=True)
        logits = torch.where(own, positives, logits)
    return -(logits / temperature).log_softmax(-1).diagonal(dim1=0, dim2=2).mean()


class MCC(MultiCrop):
    Options = MCCOptions
    gradient_scale = 5000
    weights: ClassVar = {"alignment": 200}

    def invariance(self, z: Tensor) -> Tensor:
        return multi_crop_contrast(z, self.options.temperature)


class LeaveOneOutMCC(MCC):
    def invariance(self, z: Tensor) -> Tensor:
        return multi_crop_contrast(z, self.options.temperature, leave_one_out=True)


OBJECTIVES = {"mcc": MCC, "mcc_loo": LeaveOneOutMCC}
