# The objective alone: clears every strategy and the memory.
replaces: [strategies, memory]
