"""EMP-SSL (Tong et al., 2023)."""

from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from ucl_dist.objectives.multi_crop import MultiCrop


class EMPSSL(MultiCrop):
    gradient_scale = 200
    weights: ClassVar = {"alignment": 200}

    def invariance(self, z: Tensor) -> Tensor:
        """-mean over n, i of cos(z[i, n], mean_n z[i, n]), with no stop-gradient."""
        return -F.cosine_similarity(z, z.mean(1, keepdim=True), dim=-1).mean()


OBJECTIVES = {"emp_ssl": EMPSSL}
