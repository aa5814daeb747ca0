# Ours: MCC-LOO with CLA-E's queue and moving average, on 6 crops.
include: [mcc_loo, cla_e]
views: {count: 6}
optimizer: {lr: 0.003}
when:
  online:
    stream: {repeats: 2}
