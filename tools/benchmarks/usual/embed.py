"""timm's features of a folder, as an .npz. Arguments: the weights, the folder, the crops' size and the output."""

import sys

import numpy as np

from benchmarks.usual.features import central_crops, features, saved_network

if __name__ == "__main__":
    weights, folder, size, out = sys.argv[1:]
    images = central_crops(folder, int(size))
    paths = [path for path, _ in images.samples]
    np.savez(out, features=features(saved_network(weights), images).cpu().numpy(), paths=paths)
