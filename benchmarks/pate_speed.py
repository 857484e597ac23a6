"""Stacked teachers beside a loop over them, and the time that the data-dependent analysis takes."""

import argparse
import statistics
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import pate
from hushgrad.models.networks import classifier
from hushgrad.models.pate_student import network
from pate import analysis

CLASSES, QUERIES, BATCH, RATE = 10, 150, 32, 0.003
# Each network's factory, and the shape of a row.
NETWORKS = {
    "64-32-10": (lambda: classifier("mlp", inputs=64, hidden=32), (64,)),
    "300-32-10": (lambda: classifier("mlp", inputs=300, hidden=32), (300,)),
    "784-32-10": (lambda: classifier("mlp", inputs=784, hidden=32), (784,)),
    "small-cnn": (
        lambda: nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, CLASSES)),
        (1, 8, 8),
    ),
    "strided-cnn": (lambda: network("cnn", inputs=784, hidden=32), (1, 28, 28)),
    "pooled-cnn": (lambda: classifier("cnn", inputs=784, hidden=32), (1, 28, 28)),
}


def stacked(factory, x, y, queries, teachers, steps):
    network = pate.Network(factory, steps=steps, batch_size=BATCH, learning_rate=RATE)
    ensemble = pate.Teachers(network, num_teachers=teachers, classes=range(CLASSES))
    return ensemble.vote(x, y, queries, ids=range(len(y)), progress=False)


def loop(factory, x, y, queries, teachers, steps):
    """Plain PyTorch, with the same fused optimizer."""
    owners, votes = pate.partition(range(len(y)), teachers, key=b"benchmark"), 0
    for teacher in range(teachers):
        own_x, own_y, model = x[owners == teacher], y[owners == teacher], factory()
        optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)
        for step, chosen in enumerate(torch.randint(len(own_y), (steps, BATCH))):
            optimizer.param_groups[0]["lr"] = RATE * (1 - step / steps)
            F.cross_entropy(model(own_x[chosen]), own_y[chosen]).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            votes += F.one_hot(model(queries).argmax(1), CLASSES).numpy()
    return votes


def timed(run, *arguments):
    start = time.perf_counter()
    return run(*arguments), time.perf_counter() - start


def race(name, teachers, steps, rounds):
    factory, shape = NETWORKS[name]
    centres, y = torch.randn(CLASSES, *shape), torch.randint(CLASSES, (240 * teachers + QUERIES,))
    x = (centres[y] + 2 * torch.randn(len(y), *shape)) / 2
    problem = (factory, x[QUERIES:], y[QUERIES:], x[:QUERIES], teachers)
    for run in (loop, stacked):  # Each loads parts of torch on first use.
        run(*problem[:-1], 2, 1)
    trials = [[timed(run, *problem, steps) for run in (loop, stacked)] for _ in range(rounds)]
    slow, fast = (statistics.median(trial[side][1] for trial in trials) for side in (0, 1))
    right = [votes[np.arange(QUERIES), y[:QUERIES]].mean() / teachers for votes, _ in trials[0]]
    gains = [looped[1] / at_once[1] for looped, at_once in trials]
    gain = f"{slow / fast:.1f} ({min(gains):.1f} to {max(gains):.1f})"
    print(f"| {name} | {slow:.1f} | {fast:.1f} | {gain} | {right[0]:.0%}, {right[1]:.0%} |", flush=True)


def analyse(votes):
    """Confident-GNMax as the 2018 paper ran it: the cost at 197 orders, and its smooth sensitivity at one."""
    run, orders = analysis.Run(votes, sigma=40, threshold=200, threshold_sigma=150), np.arange(2, 100.5, 0.5)
    analysis.private_epsilon(run.rdp(orders), orders=orders, delta=1e-5)
    analysis.smooth_sensitivity(run, order=14, beta=0.3 / 14)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="*", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--teachers", type=int, default=250)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("| Network | Loop s | Stacked s | Times faster (range) | Votes that are right |")
    print("|---|---|---|---|---|")
    for name in args.networks:
        race(name, args.teachers, args.steps, args.rounds)
    # From no consensus to nearly complete, so that almost no two histograms are alike.
    rng = np.random.default_rng(0)
    votes = rng.multinomial(
        250,
        rng.dirichlet(np.ones(CLASSES), 10_000) * (doubt := rng.random((10_000, 1)))
        + np.eye(1, CLASSES) * (1 - doubt),
    )
    seconds = statistics.median(timed(analyse, votes)[1] for _ in range(args.rounds))
    print(f"The analysis of 10,000 queries from 250 teachers took {seconds:.2f} s.")


if __name__ == "__main__":
    main()
