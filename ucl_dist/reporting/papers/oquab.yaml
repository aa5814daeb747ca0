# Table 8: the linear probe on the frozen features of DINOv2-S/14. Nothing is trained.
source: Oquab et al., 2024
trains: false
words: ["eval.protocols=[tuned_linear]", eval.crop=1, eval.batch=16]
protocol: tuned_linear
departures: [assumed]
notes:
  assumed: >-
    The resizing of the whole image to 224 px and the choice of the L2 weight on held-out images are assumed from
    the protocol that the paper cites.
datasets:
  cifar10: {scored_on: cifar10, images: {bank: 50000, test: 10000}}
  cifar100: {scored_on: cifar100, images: {bank: 50000, test: 10000}}
methods:
  dinov2: {words: [model.backbone=facebook/dinov2-small], published: [97.7, 87.5]}
