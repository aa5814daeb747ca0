# Progressive networks: a new column for each task.
strategies: {pnn: {}}
