"""Whole jobs on a card. With no noise, each must take the steps that it takes on a CPU."""

import copy
from functools import partial

import field_workloads as field
import pytest
import torch
from gpu_workloads import TINY
from torch import nn
from torch.utils.data import DataLoader

import dpsgd
from tests.dpsgd.integrations import test_lightning as with_lightning
from tests.dpsgd.integrations import test_transformers as with_transformers
from tests.dpsgd.opacus import runs
from tests.dpsgd.test_gpu import no_waiting
from tests.zoo import CASES

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec)")]

DEVICE = "cuda"
EXACT = dict(noise_multiplier=0.0, delta=1e-5, max_grad_norm=0.1, steps=5)


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def weights(model):
    return torch.cat([p.detach().flatten().cpu() for p in model.parameters()])


def change_in(model, dataset, loss_fn, **options):
    before = weights(model)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    settings = EXACT | dict(batch_size=len(dataset)) | options
    dpsgd.Trainer(model, optimizer, dataset, loss_fn, **settings).fit(progress=False)
    return weights(model) - before


def assert_close(actual, expected, tolerance=2e-3):
    assert expected.norm() > 0
    assert (actual - expected).norm() <= tolerance * expected.norm()


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        elif isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0
    return model


@pytest.mark.parametrize("name", field.SEVEN)
def test_jobs_with_rows_of_many_lengths(name):
    workload = TINY[name]._replace(dtype=torch.float32, batch_size=12)
    model = without_dropout(workload.model())
    train = partial(change_in, loss_fn=workload.loss, padding=workload.padding)
    on_gpu = train(copy.deepcopy(model).to(DEVICE), workload.dataset(1, DEVICE))
    assert_close(on_gpu, train(model, workload.dataset(1, "cpu")))


@pytest.mark.parametrize("name", ["mlp", "vit"])
def test_a_compiled_pass(name):
    model, loss_fn, batch = CASES[name]()
    dataset = torch.utils.data.TensorDataset(*batch)
    on_gpu = change_in(copy.deepcopy(model).to(DEVICE), dataset, loss_fn, compile=True)
    assert_close(on_gpu, change_in(model, dataset, loss_fn))


def test_correlated_noise_has_its_covariance_and_never_waits():
    model = nn.Linear(400, 500, bias=False).to(DEVICE)
    settings = dict(noise_multiplier=1.0, delta=1e-5, max_grad_norm=1.0, steps=8, batch_size=10)
    gradients = {}
    for device in (DEVICE, "cpu"):
        trainer = dpsgd.Trainer(
            model.to(device),
            torch.optim.SGD(model.parameters(), lr=0.0),
            torch.zeros(80, 400),
            lambda model, x: model(x),
            mechanism="banded",
            bands=4,
            **settings,
        )
        steps = []
        for step in range(8):
            if step < 4:
                trainer.step()
            else:
                with no_waiting():
                    trainer.step()
            steps.append(model.weight.grad.flatten().clone())
        gradients[device] = torch.stack(steps).cpu()
    on_gpu, on_cpu = (torch.cov(steps) for steps in gradients.values())
    assert on_cpu[0, 1] < -0.1 * on_cpu[0, 0]
    torch.testing.assert_close(on_gpu, on_cpu, rtol=0, atol=0.03 * on_cpu.max().item())


@pytest.mark.parametrize("mechanism", [{}, dict(mechanism="banded", bands=2)], ids=["poisson", "banded"])
def test_a_run_resumes_on_another_device(mechanism, tmp_path):
    settings = dict(epsilon=3.0, delta=1e-5, max_grad_norm=1.0, steps=6, batch_size=3, checkpoint_every=1)
    last = None
    for device in (DEVICE, "cpu", DEVICE):
        model = nn.Linear(3, 2).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        trainer = dpsgd.Trainer(
            model, optimizer, runs.rows(), runs.classify, checkpoint=tmp_path, **settings | mechanism
        )
        assert last is None or torch.equal(weights(model), last)
        trainer.step()
        trainer.step()
        last = weights(model)
        del trainer
    assert optimizer.state[model.weight]["step"] == 6


def test_an_opacus_script():
    model = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 2))
    changes = []
    for device in (DEVICE, "cpu"):
        loader = DataLoader(runs.rows(), 12, pin_memory=True)
        run = runs.make(copy.deepcopy(model).to(device), loader, noise_multiplier=0.0)
        runs.train(run, lambda m, batch, to=device: runs.classify(m, [x.to(to) for x in batch]), epochs=4)
        changes.append(weights(run.model) - weights(model))
    assert_close(*changes)


@pytest.mark.parametrize(("precision", "tolerance"), [({}, 2e-3), (dict(bf16=True), 0.1)], ids=str)
def test_the_hugging_face_trainer(precision, tolerance, tmp_path):
    options = dict(per_device_train_batch_size=with_transformers.ROWS, use_cpu=False, **precision)
    trainer = with_transformers.make(tmp_path, privacy=with_transformers.EXACT, **options)
    trainer.train()
    assert trainer.model.device.type == DEVICE
    start = weights(with_transformers.gpt2())
    expected = with_transformers.reference(with_transformers.gpt2())
    assert_close(weights(trainer.model) - start, expected - start, tolerance)


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 2e-3), ("bf16-mixed", 0.1)])
def test_lightning(precision, tolerance):
    model = with_lightning.Plain()
    start = weights(model)
    options = dict(accelerator=DEVICE, devices=1, precision=precision)
    with_lightning.fit(model, with_lightning.EXACT, size=with_lightning.ROWS, **options)
    assert_close(weights(model) - start, with_lightning.reference() - start, tolerance)
