# LeJEPA (Balestriero and LeCun), with the views and the optimiser of their minimal example.
title: LeJEPA
replaces: [objective, views, optimizer]
objective: {name: lejepa}
model: {bn_views: null, zero_residual: false}
views:
  count: 4
  area: [0.08, 1]
  brightness: 0.8
  contrast: 0.8
  saturation: 0.8
  hue: 0.2
  solarise: 0.2
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
optimizer: {name: adamw, lr: 2e-3, weight_decay: 0.05}
when:
  stream.mode=offline:
    optimizer: {schedule: cosine, warmup: 0.01}
  large_images:
    views: {blur: 0.5, blur_radius: 3}
  pretrained:  # as for DINO
    model: {frozen_statistics: true}
    optimizer: {lr: 1e-4, relative_lr: 6e-4, head_lr: 1e-3, weight_decay: 1e-4}
