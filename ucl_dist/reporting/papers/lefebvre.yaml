# Final accuracy over 20 tasks. Every method takes three steps on each 10 new images and 128 replayed ones.
source: Lefebvre et al., 2026
# The run's own scores after each task are cut to a glance. The last encoder is then scored on all images.
words: [data.class_order=per_seed, eval.headline=all_classes, eval.linear=false, eval.bank_per_class=10, eval.test_per_class=5]
protocol: adam_linear
scoring: ["eval.protocols=[adam_linear]", eval.bank_per_class=null, eval.test_per_class=null]
departures: [replay, held_out]
notes:
  replay: They replay nothing until the memory has a whole batch.
  held_out: Their probe stops on the tenth of the images that the stream lacks, and ours on a tenth of all images.
  rate: Their code has a tuned rate only for CLIMB, and every method with SimCLR has that one here.
  imagenet: >-
    Their seed draws 100 of ImageNet's classes, where ours are CMC's. They squeeze photographs to a square,
    and their stream lacks a tenth of the images.
datasets:
  cifar100: {words: [cifar100_budget, stream.per_task=2250], images: {stream: 45000, test: 10000}}
  imagenet100: {words: [imagenet100_budget], images: {stream: 126689, test: 5000}, departures: [imagenet]}
methods:
  climb: {published: [44.09 ± 0.30, 52.92 ± 1.14]}
  minred: {words: [memory.policy=similarity], published: [43.89, 43.34 ± 1.71], departures: [rate]}
  cla_r: {published: [42.89, 49.89 ± 1.12], departures: [rate]}
  cla_e: {published: [40.95, 51.03 ± 1.61], departures: [rate]}
  osiris_r: {published: [37.65, 42.72 ± 2.00], departures: [rate]}
  scale: {published: [31.32, 33.43 ± 0.59]}
