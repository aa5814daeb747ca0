from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from ucl_dist.config.schema import Memory as Spec
from ucl_dist.engine.memory import Memory
from ucl_dist.experiments.registry import Registry
from ucl_dist.policies import psa, similarity
from ucl_dist.runtime.seeds import generator

POLICIES = Registry().policies


def memory(policy, capacity, **keys):
    spec = Spec(policy=policy, capacity=capacity, **keys)
    return Memory(SimpleNamespace(memory=spec, replay_batch=4), POLICIES[policy]())


def step(seed=0, position=0, task=None):
    learner = SimpleNamespace(tasks=3, config=SimpleNamespace(seed=seed))
    return SimpleNamespace(
        rng=lambda purpose: generator(seed, purpose, position), decide=lambda f: f(), task=task, learner=learner
    )


def test_eviction_removes_the_known_items_in_order():
    # fmt: off
    features = torch.tensor([
        [0.655, 0.894, 0.416], [-0.924, -0.196, -0.591], [-0.3, 1.297, 1.53], [0.669, 0.549, 0.677],
        [-0.012, -0.076, -0.674], [-0.056, 2.26, 0.869], [-0.342, -0.472, -0.864], [0.374, 0.392, -1.443],
        [0.486, -0.569, 1.427], [0.157, 1.718, -0.458],
    ], dtype=torch.float64)
    # fmt: on
    assert similarity.most_redundant(F.normalize(features), 4) == [0, 4, 2, 5]


@given(st.integers(2, 30), st.integers(1, 15), st.integers(1, 900), st.integers(0, 99), st.booleans())
def test_eviction_is_the_greedy_rule_in_blocks_of_any_size(size, count, block, seed, copies):
    rng, count = np.random.default_rng(seed), min(count, size // 2)
    features = F.normalize(torch.tensor(rng.normal(size=(size, 3))))
    if copies:
        features = features[rng.integers(0, size, size)]
    similar, left, expected = (features @ features.T).float().numpy(), list(range(size)), []
    for _ in range(count):
        expected.append(max(left, key=lambda i: max(similar[i, j] for j in left if j != i)))
        left.remove(expected[-1])
    with patch.object(similarity, "SIMILARITIES", block):
        assert similarity.most_redundant(features, count) == expected


def test_a_feature_starts_as_the_mean_of_the_views_and_then_moves_halfway():
    held, (first, second) = memory("similarity", 9), torch.randn(2, 2, 3, 5)

    def mean(views):
        return F.normalize(F.normalize(views, dim=-1).mean(0), dim=0)

    held.arrive(np.array([7, 3]), None)
    similarity.Similarity.describe(held, np.array([7, 3]), first)
    similarity.Similarity.describe(held, np.array([3]), second[:1])
    expected = [mean(first[0]), F.normalize(mean(first[1]) + mean(second[0]), dim=0)]
    torch.testing.assert_close(held.fields["feature"], torch.stack(expected))


def test_minreds_selection_can_use_two_of_the_views():
    held, views = memory("similarity", 9, views=2), torch.randn(1, 5, 4)
    held.arrive(np.array([0]), None)
    similarity.Similarity.describe(held, np.array([0]), views)
    torch.testing.assert_close(held.fields["feature"], F.normalize(F.normalize(views[:, :2], dim=-1).sum(1)))


@pytest.mark.parametrize(("described", "kept"), [([1, 2, 3], [0, 1, 3, 4]), ([3], [1, 2, 3, 4])])
def test_items_without_a_feature_are_exempt_unless_too_few_have_one(described, kept):
    held = memory("similarity", 4)
    held.arrive(np.arange(5), None)
    similarity.Similarity.describe(
        held, np.array(described), torch.tensor([[1, 0], [0, 1], [0.1, 1]])[: len(described), None]
    )
    held.prune(step())
    assert held.ids.tolist() == kept


def test_fifo_keeps_the_newest():
    held = memory("fifo", 5)
    for batch in np.arange(12).reshape(3, 4):
        held.arrive(batch, None)
        held.prune(step())
    assert held.ids.tolist() == [7, 8, 9, 10, 11]


def test_a_reservoir_holds_every_image_equally_often():
    counts = np.zeros(20)
    for seed in range(1500):
        held = memory("reservoir", 5)
        for position, batch in enumerate(np.split(np.arange(20), [2, 9, 10, 17])):
            held.arrive(batch, None)
            held.prune(step(seed, position))
            assert len(held) == min(5, batch[-1] + 1)
        counts[held.ids] += 1
    assert chisquare(counts).pvalue > 0.05


def test_per_task_keeps_equal_shares_of_distinct_images():
    held = memory("per_task", 10)
    for task, ids in enumerate([np.arange(8), np.arange(8, 10), np.arange(10, 30)]):
        for batch in [*np.array_split(ids, 2)] * 3:
            held.arrive(batch, task)
            held.prune(step(task=task))
    assert np.bincount(held.tasks).tolist() == [3, 2, 3]
    assert len(set(held.ids)) == 8


def test_part_and_select_keeps_the_centre_of_each_cluster():
    centres = np.array([[0, 0], [10, 0], [0, 6], [10, 6]])
    points = np.concatenate([centre + np.array([[-1, -1], [0.1, 0], [1, 1]]) for centre in centres])
    assert psa.part_and_select(points, 4).tolist() == [1, 4, 7, 10]


@given(st.integers(2, 40), st.integers(1, 40), st.integers(1, 3), st.integers(0, 99))
def test_part_and_select_fills_the_memory_even_with_few_distinct_points(size, count, values, seed):
    points, count = np.random.default_rng(seed).integers(0, values, (size, 2)).astype(np.float32), min(count, size)
    chosen = psa.part_and_select(points, count)
    assert len(set(chosen)) == count
    assert len(np.unique(points[chosen], axis=0)) == min(count, len(np.unique(points, axis=0)))
