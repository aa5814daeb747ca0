# Table 2: SimSiam is trained on Split CIFAR-10, and then scored on another dataset.
source: Cheng et al., 2024
words: [cifar10_split, train.precision=fp32]
protocol: all_classes
notes:
  atd: They give no lambda, cosine scale or output count, so those are ours.
datasets:
  mnist: {scored_on: mnist, images: {stream: 50000, test: 10000}}
  fashion_mnist: {scored_on: fashion_mnist, images: {stream: 50000, test: 10000}}
  svhn: {scored_on: svhn, images: {stream: 50000, test: 26032}}
  cifar100: {scored_on: cifar100, images: {stream: 50000, test: 10000}}
methods:
  simsiam: {published: [89.23, 80.05, 49.66, 34.52]}
  simsiam+lump+atd: {published: [91.58, 82.59, 48.76, 37.53], departures: [atd]}
