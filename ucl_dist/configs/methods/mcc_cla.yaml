# Ours: MCC-LOO with CLA-E's queue and moving average, at the settings of our study.
include: [mcc_loo, cla_e]
views: {count: 6}
optimizer: {lr: 0.003}
when:
  online:
    stream: {repeats: 2}
