# MIEB's linear probe with 16 labels a class, as the mean of five draws. Nothing is trained.
source: Xiao et al., 2025
trains: false
words: ["eval.protocols=[few_shot]", eval.bank_per_class=80, eval.batch=16]
protocol: few_shot
departures: [draws]
notes:
  draws: The five draws of labelled images are ours, not theirs.
datasets:
  cifar10: {scored_on: cifar10, images: {bank: 800, test: 10000}}
  cifar100: {scored_on: cifar100, images: {bank: 8000, test: 10000}}
methods:
  dinov2: {words: [model.backbone=facebook/dinov2-small], published: [92.95, 77.02]}
