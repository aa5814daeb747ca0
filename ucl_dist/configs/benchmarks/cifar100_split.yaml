# Split CIFAR-100: offline, 20 tasks of 5 classes in label order.
include: [simsiam]
data: {dataset: cifar100, size: 32, tasks: 20}
stream: {mode: offline, batch: 128, epochs: 200}
model: {stem: cifar}
eval: {headline: within_task, k: 200, temperature: 0.1}
