# Synaptic Intelligence: hold the weights that mattered to earlier tasks.
strategies: {si: {}}
