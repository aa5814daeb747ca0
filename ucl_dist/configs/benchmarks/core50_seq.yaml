# Seq-CORe50: online, 50 tasks of one object, frames in temporal order.
include: [mcc]
data: {dataset: core50, size: 128}
stream: {mode: online, batch: 100, shuffle: false}
model: {stem: imagenet}
eval: {k: 50, temperature: 0.07}
