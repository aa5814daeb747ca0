# ImageNet-1k: online, 10 tasks of 100 classes in wnid order. In neither paper.
include: [mcc]
data: {dataset: imagenet1k, size: 224}
stream: {mode: online, batch: 100}
model: {stem: imagenet}
eval: {k: 50, temperature: 0.07, crop: 0.875}
