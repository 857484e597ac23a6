"""Asking again averages the noise away, so every answer must be paid for: python scripts/noisy_counts.py"""

import math
from contextlib import suppress

import matplotlib.pyplot as plt
import numpy as np

from accountants import BudgetExceeded, Ledger, mechanisms

TRUE_COUNT, DEVIATION = 3, 2.0
EPSILON = math.sqrt(2) / DEVIATION  # Laplace noise of scale b has standard deviation b sqrt(2).

ledger = Ledger(epsilon=40, delta=0)  # Far more than a real budget, to show what it would allow.
answers: list[float] = []
with suppress(BudgetExceeded):
    while True:
        answers.append(mechanisms.laplace(TRUE_COUNT, sensitivity=1, epsilon=EPSILON, ledger=ledger))
print(
    f"At epsilon {EPSILON:.3f} a query, a budget of {ledger.budget:g} stopped after {len(answers)} answers."
)
print(f"Their mean is {np.mean(answers):.2f}, and the true count is {TRUE_COUNT}.")

asked = np.arange(1, len(answers) + 1)
mean, margin = np.cumsum(answers) / asked, 1.96 * DEVIATION / np.sqrt(asked)
figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
axes.plot(asked, answers, ".", color="grey", label="Answers")
axes.plot(asked, mean, label="Their mean, with its 95% interval")
axes.fill_between(asked, mean - margin, mean + margin, alpha=0.2)
axes.axhline(TRUE_COUNT, color="black", linewidth=1, label="True count")
axes.axvline(len(answers) + 1, color="firebrick", linestyle="--", label="The ledger refuses")
to_epsilon_and_back = (lambda n: np.multiply(n, EPSILON), lambda e: np.divide(e, EPSILON))
axes.secondary_xaxis("top", functions=to_epsilon_and_back).set_xlabel("Epsilon spent")
axes.set(xlabel="Queries", ylabel="Count")
figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize="small")
figure.savefig("noisy_counts.png", dpi=120)
print("Drew noisy_counts.png")
