"""MoCo v2 (He et al., 2020; Chen et al., 2020), in both directions, as CaSSLe has it."""

from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ucl_dist.config.schema import ObjectiveOptions
from ucl_dist.config.section import Count, Positive, Probability
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.engine.teacher import Teacher
from ucl_dist.models.heads import Head
from ucl_dist.objectives.objective import Objective
from ucl_dist.objectives.simclr import SimCLR


class MoCoOptions(ObjectiveOptions):
    temperature: Positive = 0.2
    """The softmax's temperature."""
    momentum: Probability = 0.99
    """The key encoder's momentum."""
    queue: Count = 65536
    """The earlier images whose keys are the negatives."""


class MoCo(Objective):
    """Each view picks a moving average's key of its image's other view, among a queue of that view's earlier keys."""

    Options = MoCoOptions
    per_image = True
    copies_backbone = True
    gradient_scale = SimCLR.gradient_scale
    weights: ClassVar = SimCLR.weights
    distill = SimCLR.distill
    queue: Tensor  # [keys, 2, dim]

    def __init__(self, options: MoCoOptions, learner: Learner) -> None:
        super().__init__(options, learner)
        model = learner.config.model
        dim = model.projector_dim or 128
        self.projector = Head([learner.width, model.projector_hidden or 2048, dim], model.bn_views, norm=False)
        self.teacher = Teacher(self, follows=True, key_backbone=learner.backbone, key_projector=self.projector)
        self.register_buffer("queue", F.normalize(torch.randn(options.queue, 2, dim), dim=-1))
        self.oldest = 0  # the place in the queue that is overwritten next

    def loss(self, step: Step) -> dict[str, Tensor]:
        keys = step.notes["keys"] = F.normalize(self.teacher.embeddings(step), dim=-1)
        queries = F.normalize(step.embeddings, dim=-1).flip(1)
        positives = (queries * keys).sum(-1, keepdim=True)
        logits = torch.cat([positives, torch.einsum("ivd,kvd->ivk", queries, self.queue)], -1)
        return {"moco": -(logits / self.options.temperature).log_softmax(-1)[..., 0].mean()}

    def after_step(self, step: Step) -> None:
        self.teacher.follow(self.options.momentum)
        keys = step.notes["keys"][-len(self.queue) :]
        self.queue[step.tensor((self.oldest + np.arange(len(keys))) % len(self.queue))] = keys
        self.oldest = (self.oldest + len(keys)) % len(self.queue)


OBJECTIVES = {"moco": MoCo}
