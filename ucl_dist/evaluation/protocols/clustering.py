"""SCALE's clustering accuracy (Yu et al., 2023), with as many clusters as classes.

scikit-learn and SciPy take a second to import, so they are imported only when a protocol runs.
"""

import numpy as np

from ucl_dist.evaluation.features import Features
from ucl_dist.evaluation.protocols.protocol import Protocol
from ucl_dist.evaluation.records import Row
from ucl_dist.runtime.seeds import generator

CLUSTERED = 5000  # test images, as in SCALE: two of the methods are quadratic in them


def matched(labels: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Return which images are right under the best one-to-one matching of clusters to classes."""
    from scipy.optimize import linear_sum_assignment
    from sklearn.metrics.cluster import contingency_matrix

    classes, found = (np.unique(x, return_inverse=True)[1] for x in (labels, clusters))
    counts = contingency_matrix(classes, found)
    is_paired = np.zeros(counts.shape, bool)
    is_paired[linear_sum_assignment(counts, maximize=True)] = True
    return is_paired[classes, found]


class Clustering(Protocol):
    """A subclass defines `cluster`."""

    def cluster(self, rows: np.ndarray, count: int) -> np.ndarray:
        raise NotImplementedError

    def score(self, features: Features) -> Row:
        chosen = np.sort(generator(0, "clustering").permutation(len(features.test_labels))[:CLUSTERED])
        rows = features.test.cpu().numpy()[chosen]
        labels = features.test_labels[chosen]
        clusters = features.encoding.ranks.on_main(lambda: self.cluster(rows, len(np.unique(labels))))
        return features.by_column(matched(labels, clusters), chosen)


class KMeans(Clustering):
    """k-means clusters, matched to the classes."""

    def cluster(self, rows: np.ndarray, count: int) -> np.ndarray:
        from sklearn import cluster

        return cluster.KMeans(count, n_init=10, random_state=0).fit_predict(rows)


class Agglomerative(Clustering):
    """Average-linkage clusters by cosine distance, matched to the classes."""

    def cluster(self, rows: np.ndarray, count: int) -> np.ndarray:
        from sklearn.cluster import AgglomerativeClustering
        from sklearn.metrics.pairwise import cosine_distances

        linkage = AgglomerativeClustering(count, metric="precomputed", linkage="average")
        return linkage.fit_predict(cosine_distances(rows))


class Spectral(Clustering):
    """Spectral clusters by cosine distance, matched to the classes."""

    def cluster(self, rows: np.ndarray, count: int) -> np.ndarray:
        from sklearn.cluster import SpectralClustering
        from sklearn.metrics.pairwise import cosine_distances

        affinity = np.exp(-cosine_distances(rows) / 2)
        np.fill_diagonal(affinity, 0)
        affinity /= affinity.sum(1, keepdims=True)
        spectral = SpectralClustering(count, affinity="precomputed", random_state=0)
        return spectral.fit_predict((affinity + affinity.T) / 2)


PROTOCOLS = {"kmeans": KMeans, "agglomerative": Agglomerative, "spectral": Spectral}
