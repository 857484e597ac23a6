"""A survey in which everyone can deny their answer: python scripts/coin_survey.py

Each person flips a coin. On heads they tell the truth, and on tails a second flip answers for them.
"""

import math

import matplotlib.pyplot as plt
import numpy as np

from accountants import Ledger, mechanisms

EPSILON = math.log(3)  # A true yes is reported 3 times in 4, and a false one once.
TRUE_SHARE = 0.7

example = mechanisms.estimate_shares([True] * 60 + [False] * 40, epsilon=EPSILON)[True]
print(f"60% of yes answers gives back {example.share:.0%}.")

truths = np.random.default_rng().permutation(10_000) < 10_000 * TRUE_SHARE
responses = mechanisms.randomized_response(truths, epsilon=EPSILON, ledger=Ledger(epsilon=EPSILON, delta=0))
sizes = np.geomspace(100, len(responses), 60).round().astype(int)
share, low, high = (
    100 * np.array([mechanisms.estimate_shares(responses[:n], epsilon=EPSILON)[True] for n in sizes]).T
)
print(f"Of {len(responses):,} people, {np.mean(responses):.1%} said yes.")
print(f"The estimate is {share[-1]:.1f}% ({low[-1]:.1f} to {high[-1]:.1f}), and the truth {TRUE_SHARE:.0%}.")

figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
axes.plot(sizes, [100 * np.mean(responses[:n]) for n in sizes], color="grey", label="Said yes")
axes.plot(sizes, share, label="Estimate, with its 95% interval")
axes.fill_between(sizes, low, high, alpha=0.2)
axes.axhline(100 * TRUE_SHARE, color="black", linewidth=1, label="True share")
axes.set(xscale="log", xlabel="People asked", ylabel="Per cent")
figure.legend(loc="outside lower center", ncols=3, frameon=False)
figure.savefig("coin_survey.png", dpi=120)
print("Drew coin_survey.png")
