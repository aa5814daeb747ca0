# Ours: MCC-LOO on four wide crops, trained by Muon. The encoder is an average of the recent weights.
include: [mcc_loo]
replaces: [views, optimizer]
objective: {temperature: 0.2}
model: {projector_hidden: 512, projector_dim: 256}
views: {count: 4, area: [0.15, 0.7]}
optimizer: {name: muon, lr: 0.004, momentum: 0.95, weight_decay: 0.05}
strategies: {average: {}}
when:
  online:
    memory: {capacity: 2000}
  paper=cmp:  # whose budget is 200 crops for each batch
    stream: {repeats: 1}
    memory: {batch: 40}
