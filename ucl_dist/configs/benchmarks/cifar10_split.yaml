# Split CIFAR-10: offline, 5 tasks of 2 classes.
include: [simsiam]
data: {dataset: cifar10, size: 32, tasks: 5}
stream: {mode: offline, batch: 128, epochs: 200}
model: {stem: cifar}
eval: {headline: within_task, k: 200, temperature: 0.1}
