"""The same scripts under the real Opacus and under ours. Only the import differs."""

import importlib
import inspect
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ROWS = 24
PACKAGES = ("opacus", "dpsgd.opacus")

pytestmark = pytest.mark.filterwarnings(
    "ignore:(Secure RNG|Full backward hook|Optimal order|Detected call of|Seems like `optimizer.step)"
)


def imported(package, path):
    module, _, name = f"{package}.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


def mlp(package):
    return nn.Sequential(nn.Flatten(), nn.Linear(72, 16), nn.Tanh(), nn.Linear(16, 3))


def repaired_cnn(package, **options):
    model = nn.Sequential(nn.Conv2d(2, 48, 3), nn.BatchNorm2d(48), nn.ReLU(), nn.Flatten(), nn.Linear(768, 3))
    validator = imported(package, "validators.ModuleValidator")
    assert len(validator.validate(model, strict=False)) == 1
    model = validator.fix(model, **options)
    assert validator.is_valid(model)
    return model


def script(package, build=mlp, physical=None, schedule=None, batch_size=ROWS, epochs=3, **options):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(ROWS, 2, 6, 6), torch.randint(3, (ROWS,)))
    model = build(package)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    criterion = nn.CrossEntropyLoss(reduction=options.get("loss_reduction", "mean"))
    engine = imported(package, "PrivacyEngine")(accountant="rdp")
    settings = dict(module=model, optimizer=optimizer, data_loader=DataLoader(data, batch_size))
    settings |= dict(noise_multiplier=0.0, max_grad_norm=2.5) | options
    if options.get("grad_sample_mode") == "ghost":
        model, optimizer, criterion, loader = engine.make_private(criterion=criterion, **settings)
    else:
        model, optimizer, loader = engine.make_private(**settings)
    scheduler = schedule and schedule(package, optimizer)

    def epoch(batches):
        for x, y in batches:
            optimizer.zero_grad()
            loss = criterion(model(x), y)
            loss.backward()
            optimizer.step()
            assert isinstance(loss.item(), float)

    for _ in range(epochs):
        if physical is None:
            epoch(loader)
        else:
            manager = imported(package, "utils.batch_memory_manager.BatchMemoryManager")
            with manager(data_loader=loader, max_physical_batch_size=physical, optimizer=optimizer) as parts:
                epoch(parts)
        if scheduler:
            scheduler.step()
    return model.state_dict(), engine


def scheduled(name, **options):
    return lambda package, optimizer: imported(package, f"schedulers.{name}")(optimizer, **options)


SCRIPTS = {
    "mlp": {},
    "repaired cnn": dict(build=repaired_cnn),
    "instance norm": dict(build=lambda package: repaired_cnn(package, replace_bn_with_in=True)),
    "memory manager": dict(physical=5),
    "parts of one": dict(physical=1),
    "learning rate": dict(schedule=lambda _, optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)),
    "ghost": dict(grad_sample_mode="ghost"),
    "ghost in parts": dict(grad_sample_mode="ghost", physical=7),
    "functorch": dict(grad_sample_mode="functorch"),
    "per layer": dict(clipping="per_layer", max_grad_norm=[2.0, 0.1, 1.5, 0.5]),
    "sum": dict(loss_reduction="sum"),
    "bound": dict(schedule=scheduled("ExponentialGradClip", gamma=0.5)),
    "bound by function": dict(schedule=scheduled("LambdaGradClip", scheduler_function=lambda n: 1 / (n + 1))),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_with_no_noise_and_a_rate_of_1_the_weights_agree(name):
    (theirs, _), (ours, _) = (script(package, **SCRIPTS[name]) for package in PACKAGES)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
    untrained, _ = script("opacus", **SCRIPTS[name], epochs=0)
    assert max((ours[key] - untrained[key]).abs().max() for key in ours) > 0.005


NOISE = {
    "exponential noise": dict(schedule=scheduled("ExponentialNoise", gamma=0.8)),
    "step noise": dict(schedule=scheduled("StepNoise", gamma=0.8, step_size=2)),
    "noise by function": dict(schedule=scheduled("LambdaNoise", noise_lambda=lambda n: 1 + n)),
}


@pytest.mark.parametrize("batch_size", [ROWS, 12])
@pytest.mark.parametrize("name", SCRIPTS | NOISE)
def test_rdp_epsilons_agree(name, batch_size):
    settings = (SCRIPTS | NOISE)[name] | dict(noise_multiplier=1.3, batch_size=batch_size)
    (_, theirs), (_, ours) = (script(package, **settings) for package in PACKAGES)
    assert ours.accountant.history == theirs.accountant.history
    assert ours.get_epsilon(1e-5) == pytest.approx(theirs.get_epsilon(1e-5), rel=0.01)


@pytest.mark.parametrize("accountant", ["rdp", "prv"])
@pytest.mark.parametrize(("target", "rate", "epochs"), [(1.0, 0.01, 5), (8.0, 0.125, 10)])
def test_calibration_agrees_and_meets_the_target(accountant, target, rate, epochs):
    settings = dict(target_epsilon=target, target_delta=1e-5, sample_rate=rate, epochs=epochs)
    theirs, ours = (
        imported(package, "accountants.utils.get_noise_multiplier")(**settings, accountant=accountant)
        for package in PACKAGES
    )
    assert ours == pytest.approx(theirs, rel=0.015)
    peer = imported("opacus", "accountants.create_accountant")(accountant)
    peer.history = [(ours, rate, round(epochs / rate))]
    assert peer.get_epsilon(1e-5) == pytest.approx(target, abs=0.015 * target)


def test_a_checkpoint_that_opacus_wrote_opens(tmp_path):
    made = []
    for package in PACKAGES:
        engine, model = imported(package, "PrivacyEngine")(accountant="rdp"), mlp(package)
        loader = DataLoader(TensorDataset(torch.zeros(ROWS, 72)), 6)
        settings = dict(optimizer=torch.optim.Adam(model.parameters()), data_loader=loader, max_grad_norm=1.0)
        made.append((engine, *engine.make_private(module=model, noise_multiplier=1.0, **settings)))
    (theirs, model, optimizer, loader), (ours, our_model, our_optimizer, _) = made
    for (x,) in loader:
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
    path = tmp_path / "checkpoint.pt"
    theirs.save_checkpoint(path=path, module=model, optimizer=optimizer, checkpoint_dict={"epoch": 1})
    assert ours.load_checkpoint(path=path, module=our_model, optimizer=our_optimizer)["epoch"] == 1
    torch.testing.assert_close(our_model.state_dict(), model.state_dict())
    assert ours.get_epsilon(1e-5) == pytest.approx(theirs.get_epsilon(1e-5), rel=0.01)


@pytest.mark.parametrize(
    "path",
    [
        "PrivacyEngine.__init__",
        "PrivacyEngine.make_private",
        "PrivacyEngine.save_checkpoint",
        "PrivacyEngine.load_checkpoint",
        "utils.batch_memory_manager.BatchMemoryManager.__init__",
        "data_loader.DPDataLoader.from_data_loader",
        "distributed.DifferentiallyPrivateDistributedDataParallel.__init__",
        "validators.ModuleValidator.validate",
        "schedulers.StepNoise.__init__",
    ],
)
def test_every_argument_has_opacuss_name_and_default(path):
    holder, _, method = path.rpartition(".")
    theirs, ours = (inspect.signature(getattr(imported(p, holder), method)).parameters for p in PACKAGES)
    for name, parameter in theirs.items():
        assert name in ours
        assert ours[name].default == parameter.default or name == "criterion"


def test_opacus_is_not_imported():
    code = "import sys, dpsgd.opacus.utils.batch_memory_manager; sys.exit('opacus' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
