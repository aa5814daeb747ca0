# MoCo v2 (He et al., Chen et al.) in both directions, with SimSiam's views.
title: MoCo v2
include: [simsiam]
objective: {name: moco, queue: 4096}
optimizer: {lr: 0.03}
when:
  stream.mode=offline:
    optimizer: {schedule: cosine}
  photographs:
    objective: {queue: 65536}
    optimizer: {weight_decay: 1e-4}
