# CORe50, offline, in 10 tasks of one category's objects. In neither paper.
include: [simsiam]
data: {dataset: core50, size: 128, tasks: 10}
stream: {mode: offline, batch: 128, epochs: 200}
model: {stem: imagenet}
eval: {headline: within_task, k: 200, temperature: 0.1}
