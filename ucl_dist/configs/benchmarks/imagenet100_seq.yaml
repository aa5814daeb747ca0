# Seq-ImageNet-100: online, 10 tasks of 10 classes and 12,000 images.
include: [mcc]
data: {dataset: imagenet100, size: 224, tasks: 10}
stream: {mode: online, batch: 100, per_task: 12000}
model: {stem: imagenet}
eval: {k: 50, temperature: 0.07, crop: 0.875}
