"""One protocol to a file. Each names itself in its own PROTOCOLS, as a plug-in does."""
