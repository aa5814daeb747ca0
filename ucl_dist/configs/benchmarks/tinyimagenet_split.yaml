# Split Tiny-ImageNet: offline, 20 tasks of 5 of the first 100 classes.
include: [simsiam]
data: {dataset: tinyimagenet, size: 64, tasks: 20}
stream: {mode: offline, batch: 128, epochs: 200}
model: {stem: cifar}
eval: {headline: within_task, k: 200, temperature: 0.1}
