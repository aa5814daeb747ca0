"""One memory policy to a file. Each names itself in its own POLICIES, as a plug-in does."""
