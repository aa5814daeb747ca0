# DINO (Caron et al.): two global and eight local crops, on the benchmark's backbone or on a ViT that you name.
title: DINO
replaces: [objective, views, optimizer]
objective: {name: dino}
model: {bn_views: null, zero_residual: false}
views:
  count: 10
  area: [0.4, 1]
  interpolation: bicubic
  saturation: 0.2
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  groups:
    second: {first: 1, solarise: 0.2}
    local: {first: 2, size: 16, area: [0.05, 0.4]}
optimizer: {name: adamw, lr: 2.5e-4, weight_decay: 0.04, clip_each: 3}
when:
  stream.mode=offline:
    optimizer: {schedule: cosine, warmup: 0.1}
  large_images:
    views: {groups: {local: {size: 32}}}
  photographs:
    views: {blur: 1, groups: {second: {blur: 0.1}, local: {size: 96, blur: 0.5}}}
  pretrained:  # a low rate, and frozen statistics
    model: {frozen_statistics: true}
    optimizer: {lr: 1e-4, relative_lr: 6e-4, head_lr: 1e-3, weight_decay: 1e-4}
