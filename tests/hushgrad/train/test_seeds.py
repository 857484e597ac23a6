"""One seed repeats a run, and gives a run with other settings noise of its own."""

import safetensors.torch
import torch

from hushgrad.train.lifecycle import RunLifecycle


def test_one_seed_at_two_learning_rates_shares_no_noise(train):
    """The noise swamps one step's gradient, so shared noise would move the weights in one direction."""

    def weights(rate, out):
        one_step = "training.epochs=0.01", "training.batch_size=20", "privacy.epsilon=0.001"
        train("digits", *one_step, "training.optimizer=sgd", f"training.learning_rate={rate}", out=out)
        tensors = safetensors.torch.load_file(f"{out}/release/model.safetensors")
        return torch.cat([tensor.flatten() for tensor in tensors.values()])

    first = weights(100, "first")
    assert torch.equal(first, weights(100, "again"))
    assert abs(torch.cosine_similarity(first, weights(200, "other"), dim=0)) < 0.2


def test_settings_that_the_report_leaves_out_get_noise_of_their_own(run, people, monkeypatch):
    noise_seed = RunLifecycle.noise_seed
    seeds = []

    def noted(self, seed):
        seeds.append(noise_seed(self, seed))
        raise KeyboardInterrupt

    people(count=100)
    monkeypatch.setattr(RunLifecycle, "noise_seed", noted)
    table = ("tabular", "data.path=people.csv", "data.target=income", "seed=5", "--out", "out")
    changes = ("data.classes=High,Low", "data.classes=Low,High", "data.ignore=hours", "data.delimiter=,")
    for change in ("title=One", "training.workers=1", *changes):
        assert run("train", *table, change)[0] == 130
    assert seeds[0] == seeds[1]
    assert len(set(seeds)) == 1 + len(changes)
