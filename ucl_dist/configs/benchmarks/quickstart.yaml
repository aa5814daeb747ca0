# Generated textures, online, 4 tasks of 2 classes. It needs no download and no GPU.
include: [mcc]
data: {dataset: generated, size: 24, tasks: 4}
stream: {mode: online, batch: 40}
model: {stem: cifar, width: 16, blocks: 1, projector_hidden: 256, projector_dim: 64}
eval: {k: 20, temperature: 0.07}
views: {count: 8}
memory: {capacity: 256}
