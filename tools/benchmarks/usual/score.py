"""kNN on timm's features, and scikit-learn's linear probe if it is asked for.

Arguments: `knn` or `linear`, the dataset, the crops' size, the output, and the weights of each encoder.
"""

import json
import sys
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.usual.features import accuracy, central_crops, features, knn, saved_network


def linear(bank: Tensor, labels: list[int], queries: Tensor) -> Tensor:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=3000)).fit(bank.cpu().numpy(), labels)
    return torch.from_numpy(probe.predict(queries.cpu().numpy()))


if __name__ == "__main__":
    protocol, root, size, out, *encoders = sys.argv[1:]
    train, test = (central_crops(f"{root}/{split}", int(size)) for split in ("train", "test"))
    scores = []
    for weights in encoders:
        network = saved_network(weights)
        bank, queries = features(network, train), features(network, test)
        scores.append({"knn": accuracy(knn(bank, train.targets, queries), test.targets)})
        if protocol == "linear":
            scores[-1]["linear"] = accuracy(linear(bank, train.targets, queries), test.targets)
    Path(out).write_text(json.dumps(scores))
