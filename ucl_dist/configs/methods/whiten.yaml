# Ours, for pretrained weights: a linear map from how features move under augmentation. It trains nothing and keeps no image.
replaces: [objective, views, optimizer, memory, strategies, update]
objective: {name: adapt}
update: {enabled: true, steps: 0}
model: {bn_views: null, zero_residual: false, frozen_statistics: true, whitening: true}
views: {count: 2, area: [0.6, 1], flip: 0, interpolation: bicubic}
stream: {epochs: 1, repeats: 1}
