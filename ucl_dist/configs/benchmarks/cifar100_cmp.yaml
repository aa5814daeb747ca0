# CMP's Split CIFAR-100: online, 20 tasks, 45,000 images in batches of 10. Its methods spend 200 crops on a batch.
include: [simsiam, cmp]
paper: cmp
data: {dataset: cifar100, size: 32, tasks: 20, class_order: seed}
stream: {mode: online, batch: 10, per_task: 2250}
model: {stem: cifar}
eval: {k: 50, temperature: 0.07}
