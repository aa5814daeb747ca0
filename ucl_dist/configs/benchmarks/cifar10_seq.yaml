# Seq-CIFAR-10: online, 10 tasks of one class.
include: [mcc]
data: {dataset: cifar10, size: 32, tasks: 10}
stream: {mode: online, batch: 100}
model: {stem: cifar}
eval: {k: 50, temperature: 0.07}
