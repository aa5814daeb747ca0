"""One strategy to a file. Each names itself in its own STRATEGIES, as a plug-in does."""
