# Barlow Twins with Cheng et al.'s views and optimiser.
include: [simsiam]
objective: {name: barlow}
