# Class-incremental learning with CaSSLe, over five tasks.
source: Fini et al., 2022
words: [cassle]
departures: [schedule]
notes:
  schedule: >-
    Our rate changes with each step and rises from zero, where theirs changes with each epoch and rises from 0.003.
    Our momentum carries over between tasks, and an epoch's last short batch is kept.
  probe: Their code trains the classifier beside the encoder, by SGD.
  padding: Our first convolution has a padding of 1, where theirs has 2.
datasets:
  cifar100:
    words: [cifar100_cassle]
    protocol: linear
    images: {stream: 50000, test: 10000}
    departures: [probe, padding]
  imagenet100:
    words: [imagenet100_cassle]
    protocol: cassle_linear
    similar: linear
    scoring: ["eval.protocols=[cassle_linear]"]
    images: {stream: 126689, test: 5000}
methods:
  byol: {published: [62.2, 66.4]}
  barlow: {published: [60.4, 68.2]}
  simclr: {published: [58.3, 68.0]}
  vicreg: {published: [53.6, 64.8]}
