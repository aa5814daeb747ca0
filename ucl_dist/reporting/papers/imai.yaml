# Table 6 of the supplement: MCC with the coding rate, and without it.
source: Imai et al., 2024
words: [train.precision=fp32]
protocol: all_classes
departures: [protocol]
notes:
  protocol: The supplement does not state its evaluation protocol. Ours is that of the first author's later code.
datasets:
  imagenet100: {words: [imagenet100_seq], images: {stream: 120000, test: 5000}}
methods:
  mcc: {published: [25.81]}
  no_tcr: {words: [mcc, objective.tcr_weight=0], published: [23.19]}
