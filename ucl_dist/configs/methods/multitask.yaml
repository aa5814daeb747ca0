# Joint training on all tasks: the upper bound.
strategies: {multitask: {}}
