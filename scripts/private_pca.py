"""Clustering a Gaussian mixture after private PCA, against epsilon: python scripts/private_pca.py

Only the directions are private. The points that are clustered are a separate, public sample.
"""

import matplotlib.pyplot as plt
import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from accountants import Ledger, mechanisms

CLUSTERS, WIDTH, MAX_NORM = 3, 100, 11.0
EPSILONS, RUNS = [0.03, 0.1, 0.2, 0.3, 0.5, 1, 3, 10], 10

made_up = np.random.default_rng(0)
centres = 4 * (np.eye(CLUSTERS, WIDTH) - np.eye(CLUSTERS, WIDTH).mean(axis=0))
labels = made_up.integers(CLUSTERS, size=4000)
private, public = np.split(centres[labels] + made_up.normal(size=(len(labels), WIDTH)), [3000])


def project(epsilon: float) -> NDArray[np.float64]:
    ledger = Ledger(epsilon=epsilon, delta=1e-5)  # A new one each time only because the data is made up.
    found = mechanisms.pca(private, components=2, max_norm=MAX_NORM, epsilon=epsilon, ledger=ledger)
    return public @ found.directions.T


def agreement(points: NDArray[np.float64]) -> float:
    return adjusted_rand_score(labels[len(private) :], KMeans(CLUSTERS, n_init=3).fit_predict(points))


scores = np.array([[agreement(project(epsilon)) for _ in range(RUNS)] for epsilon in EPSILONS])
plain = agreement(public @ np.linalg.svd(private, full_matrices=False).Vh[:2].T)
for epsilon, row in zip(EPSILONS, scores, strict=True):
    print(f"Epsilon {epsilon:<5g} adjusted Rand index {row.mean():.2f}")
print(f"No noise      adjusted Rand index {plain:.2f}")

figure, (axes, *pictures) = plt.subplots(
    1, 3, figsize=(10, 3.3), width_ratios=[1.6, 1, 1], layout="constrained"
)
axes.errorbar(EPSILONS, scores.mean(axis=1), scores.std(axis=1), marker="o", label=f"Private, {RUNS} runs")
axes.axhline(plain, color="black", linewidth=1, label="No noise")
axes.set(xscale="log", xlabel="Epsilon", ylabel="Agreement with the true clusters")
axes.legend(frameon=False, loc="lower right")
for picture, epsilon in zip(pictures, (0.1, 3), strict=True):
    picture.scatter(*project(epsilon).T, c=labels[len(private) :], s=5)
    picture.set(title=f"Epsilon {epsilon}", xticks=[], yticks=[])
figure.savefig("private_pca.png", dpi=120)
print("Drew private_pca.png")
