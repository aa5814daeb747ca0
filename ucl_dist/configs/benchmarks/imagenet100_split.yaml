# ImageNet-100, offline, in 10 tasks with Cheng et al.'s settings. In neither paper.
include: [simsiam]
data: {dataset: imagenet100, size: 224, tasks: 10}
stream: {mode: offline, batch: 128, epochs: 200}
model: {stem: imagenet}
eval: {headline: within_task, k: 200, temperature: 0.1, crop: 0.875}
