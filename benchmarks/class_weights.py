"""The recall of a rare class under each way of weighting the loss, at two clipping bounds."""

import argparse
import statistics
import warnings

import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

import dpsgd

ROWS, FEATURES, RARE_SHARE, DISTANCE = 6000, 10, 0.05, 2.5
WEIGHTS = torch.tensor([1.0, 19.0])
BOUNDS = (1.0, 0.01)
LOSSES = {
    "No weights": F.cross_entropy,
    "`weight=[1, 19]` in a mean": lambda logits, y: F.cross_entropy(logits, y, WEIGHTS),
    "`weight=[1, 19]` in a sum": lambda logits, y: F.cross_entropy(logits, y, WEIGHTS, reduction="sum"),
    "`weight=[1/19, 1]` in a sum": lambda logits, y: F.cross_entropy(
        logits, y, WEIGHTS / 19, reduction="sum"
    ),
    "`weight_by_class`": lambda logits, y: dpsgd.weight_by_class(
        F.cross_entropy(logits, y, reduction="none"), y, WEIGHTS
    ),
}


def recall(loss, max_grad_norm, seed):
    """Train a logistic regression on two Gaussian clouds, and score it on the same rows."""
    torch.manual_seed(seed)
    y = (torch.rand(ROWS) < RARE_SHARE).long()
    x = torch.randn(ROWS, FEATURES)
    x[:, 0] += DISTANCE * y
    model = torch.nn.Linear(FEATURES, 2)
    dpsgd.Trainer(
        model,
        torch.optim.Adam(model.parameters(), lr=0.05),
        TensorDataset(x, y),
        lambda model, batch: loss(model(batch[0]), batch[1]),
        epsilon=3.0,
        delta=1e-5,
        steps=150,
        batch_size=500,
        max_grad_norm=max_grad_norm,
        seed=seed,
    ).fit(progress=False)
    return model(x[y == 1]).argmax(1).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # Of the very weights that are being tried.
    print("| Loss |", " | ".join(f"`max_grad_norm={bound:g}`" for bound in BOUNDS), "|\n|---|---|---|")
    for name, loss in LOSSES.items():
        cells = []
        for bound in BOUNDS:
            recalls = [recall(loss, bound, seed) for seed in range(args.seeds)]
            cells.append(f"{statistics.fmean(recalls):.2f} ({min(recalls):.2f} to {max(recalls):.2f})")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
