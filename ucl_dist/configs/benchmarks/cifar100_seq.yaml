# Seq-CIFAR-100: online, 20 tasks that are the superclasses.
include: [mcc]
data: {dataset: cifar100, size: 32, task_by: superclass}
stream: {mode: online, batch: 100}
model: {stem: cifar}
eval: {k: 50, temperature: 0.07}
