# Tables 1 and 3: accuracy, with forgetting in brackets. Each is the mean of three runs.
source: Cheng et al., 2024
words: [train.precision=fp32]
protocol: within_task
notes:
  atd: They give no lambda, cosine scale or output count, so those are ours.
  madaan: >-
    Their baselines appear to be Madaan et al.'s, at batch 256 and rate 0.03, with forgetting over all T tasks.
    Ours have the batch of 128 and the rate of 0.015 of their ATD rows.
  pnn: The width of their columns is unknown.
  classes: Our 100 classes are Tiny-ImageNet's first by wnid, and theirs may be others.
datasets:
  cifar10: {words: [cifar10_split], images: {stream: 50000, test: 10000}}
  cifar100: {words: [cifar100_split], images: {stream: 50000, test: 10000}}
  tinyimagenet: {words: [tinyimagenet_split], images: {stream: 50000, test: 5000}, departures: [classes]}
methods:
  supervised: {published: [82.87 (14.26), 61.08 (31.23), 53.10 (33.15)], departures: [madaan]}
  supervised+pnn: {published: [82.74, 66.05, 64.38], departures: [madaan, pnn]}
  supervised+si: {published: [85.18 (11.39), 63.58 (27.98), 44.96 (26.29)], departures: [madaan]}
  supervised+agem: {published: [82.41 (13.82), 59.81 (30.08), 60.45 (24.94)], departures: [madaan]}
  supervised+gss: {published: [89.49 (7.50), 70.78 (21.28), 70.96 (14.76)], departures: [madaan]}
  supervised+der: {published: [91.35 (5.65), 79.52 (12.80), 68.03 (17.74)], departures: [madaan]}
  supervised+multitask: {published: [97.77, 93.89, 91.79], departures: [madaan]}
  simsiam: {published: [90.11 (5.42), 75.42 (10.19), 71.07 (9.48)], departures: [madaan]}
  simsiam+pnn: {published: [90.93, 66.58, 62.15], departures: [madaan, pnn]}
  simsiam+si: {published: [92.75 (1.81), 80.08 (5.54), 72.34 (8.26)], departures: [madaan]}
  simsiam+der: {published: [91.22 (4.63), 77.27 (9.31), 71.90 (8.36)], departures: [madaan]}
  simsiam+lump: {published: [91.00 (2.92), 82.30 (4.71), 76.66 (3.54)], departures: [madaan]}
  simsiam+atd: {published: [91.27 (5.02), 78.59 (8.74), 73.99 (7.02)], departures: [atd]}
  simsiam+lump+atd: {published: [91.79 (1.84), 82.52 (3.18), 76.91 (3.00)], departures: [atd]}
  simsiam+multitask: {published: [95.76, 86.31, 82.89], departures: [madaan]}
  simsiam+der+atd: {published: [91.52 (3.23)], departures: [atd]}
  simsiam+cassle: {published: [91.23 (2.74)]}
  simsiam+cassle+atd: {published: [91.35 (1.72)], departures: [atd]}
  barlow: {published: [87.72 (4.08), 71.97 (9.45), 66.28 (8.89)], departures: [madaan]}
  barlow+pnn: {published: [87.52, 57.93, 48.70], departures: [madaan, pnn]}
  barlow+si: {published: [90.21 (2.03), 75.04 (7.43), 56.96 (17.04)], departures: [madaan]}
  barlow+der: {published: [88.67 (2.41), 73.48 (7.98), 68.56 (7.87)], departures: [madaan]}
  barlow+lump: {published: [90.31 (1.13), 80.24 (3.53), 72.17 (2.43)], departures: [madaan]}
  barlow+atd: {published: [89.38 (3.21), 75.65 (7.80), 70.71 (6.95)], departures: [atd]}
  barlow+lump+atd: {published: [91.28 (1.93), 80.79 (3.21), 74.75 (2.38)], departures: [atd]}
  barlow+multitask: {published: [95.48, 87.16, 82.42], departures: [madaan]}
