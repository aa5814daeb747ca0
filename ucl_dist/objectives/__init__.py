"""One objective to a file. Each names itself in its own OBJECTIVES, as a plug-in does."""
