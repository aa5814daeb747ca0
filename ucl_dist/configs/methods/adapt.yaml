# Ours, for pretrained weights: `whiten`, then training of the last blocks through that map, kept only if it is better.
replaces: [objective, views, optimizer, memory, strategies.replay, update]
objective: {name: adapt}
update: {enabled: true}
model: {bn_views: null, zero_residual: false, frozen_statistics: true, whitening: true, trained_blocks: 2}
views: {count: 2, area: [0.6, 1], flip: 0, interpolation: bicubic}
optimizer: {name: adamw, lr: 2e-3, relative_lr: 1.5e-2, weight_decay: 1e-4, schedule: cosine, warmup: 0.1}
memory: {policy: reservoir, capacity: 1024, batch: 8}
strategies: {replay: {}}
stream: {batch: 40, epochs: 1, repeats: 1}
