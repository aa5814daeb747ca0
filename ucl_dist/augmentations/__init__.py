"""One augmentation to a file. Each names itself in its own AUGMENTATIONS, as a plug-in does."""
