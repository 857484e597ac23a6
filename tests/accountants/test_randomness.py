import copy
import os
import pickle
import random

import numpy as np
import pytest
from scipy import stats

from accountants import SecureRandom


def test_global_seeds_do_not_reach_it():
    def draw():
        random.seed(0)
        np.random.seed(0)
        return SecureRandom().secret(16)

    assert draw() != draw()


def test_a_seed_repeats_and_every_bit_of_it_counts():
    def draw(seed, stream=""):
        return SecureRandom(seed=seed, stream=stream).secret(16)

    assert draw(1) == draw(1)
    assert len({draw(0), draw(1), draw(1 + 2**32), draw(1 + 2**100), draw(1, "other")}) == 5


def test_the_stream_is_the_same_however_it_is_cut():
    whole, parts = SecureRandom(seed=0), SecureRandom(seed=0)
    assert whole.secret(600_010) == b"".join(parts.secret(n) for n in (3, 0, 300_000, 7, 300_000))


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy, copy.deepcopy])
def test_it_cannot_be_saved_or_copied(duplicate):
    with pytest.raises(TypeError, match="cannot be saved"):
        duplicate(SecureRandom())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_repeat_its_parent():
    rng, (reader, writer) = SecureRandom(), os.pipe()
    if (child := os.fork()) == 0:
        os.write(writer, rng.secret(16))
        os._exit(0)
    os.waitpid(child, 0)
    assert os.read(reader, 16) != rng.secret(16)


@pytest.mark.parametrize("rate", [1e-4, 1 / 256, 0.0059, 0.5, 0.999])
def test_poisson_sampling_has_the_rate_asked_for(rate):
    units = 20_000_000
    size = len(SecureRandom(seed=0).poisson_sample(units, sample_rate=rate))
    assert stats.binomtest(size, units, rate).pvalue > 1e-3


def test_units_are_sampled_independently():
    rng = SecureRandom(seed=0)
    subsets = [sum(2**i for i in rng.poisson_sample(3, sample_rate=0.3)) for _ in range(20_000)]
    chances = np.array([0.3 ** k.bit_count() * 0.7 ** (3 - k.bit_count()) for k in range(8)])
    assert stats.chisquare(np.bincount(subsets), 20_000 * chances).pvalue > 1e-3


def test_sampling_at_the_ends():
    assert SecureRandom().poisson_sample(4, sample_rate=1).tolist() == [0, 1, 2, 3]
    assert SecureRandom().poisson_sample(10_000, sample_rate=0).size == 0
    assert SecureRandom().poisson_sample(0, sample_rate=0.5).size == 0
