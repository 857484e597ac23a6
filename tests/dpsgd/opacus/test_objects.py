"""The layer's objects as scripts really treat them: copied, pickled, wrapped and handed to frameworks."""

import copy
import io
import pickle
import warnings

import accelerate
import lightning
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, get_worker_info

from dpsgd.opacus import PrivacyEngine
from dpsgd.opacus.data_loader import DPDataLoader
from dpsgd.opacus.lightning import DPLightningDataModule
from dpsgd.opacus.schedulers import ExponentialNoise
from dpsgd.opacus.utils.batch_memory_manager import BatchMemoryManager
from tests.dpsgd.opacus.runs import classify, make, rows, steps_of, train, weights

COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))}
EXACT = dict(noise_multiplier=0.0, max_grad_norm=0.05)
each_copy = pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)


def linear():
    torch.manual_seed(0)
    return nn.Linear(3, 2)


def by_loop(model, loss_fn, data, steps, bound=0.05):
    """Return the weights after DP-SGD without noise on all the rows, an example at a time."""
    parameters = list(model.parameters())
    for _ in range(steps):
        total = 0
        for example in DataLoader(data, 1):
            grads = torch.autograd.grad(loss_fn(model, example), parameters, materialize_grads=True)
            flat = torch.cat([grad.flatten() for grad in grads])
            total = total + flat * min(1, bound / float(flat.norm()))
        nn.utils.vector_to_parameters(weights(model) - 0.1 * total / len(data), parameters)
    return weights(model)


def assert_two_clipped_steps(model):
    torch.testing.assert_close(weights(model), by_loop(linear(), classify, rows(), steps=2))


@each_copy
@pytest.mark.parametrize("wrap_model", [True, False])
def test_a_federated_client_is_copied_between_rounds(duplicate, wrap_model):
    client = dict(engine=PrivacyEngine(), model=linear(), loader=DataLoader(rows(), 12))
    for _ in range(2):
        run = make(**client, wrap_model=wrap_model, **EXACT)
        if not wrap_model:
            duplicate(run.model)  # The handle.
            run = run._replace(model=client["model"])
        train(run)
        client = duplicate(dict(engine=run.engine, model=run.model, loader=run.loader))
    assert steps_of(client["engine"]) == 2
    assert_two_clipped_steps(client["model"])


@pytest.mark.parametrize("second_wraps", [True, False])
def test_a_module_whose_forward_was_replaced_is_made_private_again(second_wraps):
    model = linear()
    first = make(model, wrap_model=False, **EXACT)
    train(first._replace(model=model))
    second = make(model, wrap_model=second_wraps, **EXACT)
    first.model.cleanup()  # It must not detach the second engine.
    train(second if second_wraps else second._replace(model=model))
    assert_two_clipped_steps(model)


@each_copy
def test_a_copy_of_an_engine_has_its_own_record_and_no_rows(duplicate):
    run = train(make())
    engine = duplicate(run.engine)
    train(run)
    assert engine.dataset is None
    assert (steps_of(engine), steps_of(run.engine)) == (1, 2)
    train(make(engine=engine))
    run.engine.accountant.load_state_dict(engine.accountant.state_dict())
    assert steps_of(run.engine) >= 3


@each_copy
def test_what_cannot_be_copied_says_what_to_save(duplicate):
    run = train(make(linear(), engine=PrivacyEngine(seed=1), **EXACT))
    for value in (run.engine, run.optimizer, ExponentialNoise(run.optimizer, gamma=0.9)):
        with pytest.raises(TypeError, match=r"state_dict\(\)"):
            duplicate(value)
    assert not duplicate(run.loader).streams.is_seeded
    file = io.BytesIO()
    run.engine.save_checkpoint(path=file, module=run.model, optimizer=run.optimizer)
    file.seek(0)
    resumed = make(engine=PrivacyEngine(seed=1), **EXACT)
    resumed.engine.load_checkpoint(path=file, module=resumed.model, optimizer=resumed.optimizer)
    assert steps_of(train(resumed).engine) == 2
    assert_two_clipped_steps(resumed.model)


@each_copy
def test_a_copy_of_the_wrapper_warns_only_if_it_is_trained(duplicate):
    run = make()
    model = duplicate(run.model)
    with warnings.catch_warnings(action="error"):
        model.eval()(torch.ones(1, 3))
        run.model.cleanup()
        run.model(torch.ones(1, 3))
    with pytest.warns(UserWarning, match="training it is not private"):
        model.train()(torch.ones(1, 3))


WRAPPERS = {
    "compile": lambda model: torch.compile(model, backend="aot_eager"),
    "DataParallel": nn.DataParallel,
    "Sequential": lambda model: nn.Sequential(nn.Identity(), model),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_private_module_can_be_wrapped(name):
    run = make(linear(), **EXACT)
    train(run._replace(model=WRAPPERS[name](run.model)), epochs=2)
    assert_two_clipped_steps(run.model)


def test_a_whole_step_can_be_compiled():
    run = make(linear(), **EXACT)

    @torch.compile(backend="eager")
    def step(batch):
        run.optimizer.zero_grad()
        classify(run.model, batch).backward()
        run.optimizer.step()

    for _ in range(2):
        step(*run.loader)
    assert_two_clipped_steps(run.model)


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def test_accelerate_prepares_all_three(accelerator, tmp_path):
    run = make(linear(), **EXACT)
    model, optimizer, loader = accelerator.prepare(*run[1:])
    for _ in range(2):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(classify(model, batch))
            optimizer.step()
    accelerator.save_state(tmp_path)
    assert steps_of(run.engine) == 2
    assert_two_clipped_steps(model)


def test_accelerate_with_several_processes_is_refused_by_name(accelerator, monkeypatch):
    loader = make().loader
    monkeypatch.setitem(accelerate.PartialState._shared_state, "num_processes", 2)
    with pytest.raises(ValueError, match=r"Accelerate has 2 processes.*DistributedDataParallel"):
        accelerator.prepare_data_loader(loader)


@pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec)")
@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning])
def test_a_lightning_module_makes_itself_private(package):
    class Data(package.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(rows(), 12)

    class Classifier(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = linear()
            self.engine = PrivacyEngine()

        def forward(self, x):
            return self.layer(x)

        def training_step(self, batch):
            loss = classify(self, batch)
            self.log("loss", loss, on_epoch=True)
            return loss

        def configure_optimizers(self):
            return make(self, self.trainer.datamodule.train_dataloader(), self.engine, **EXACT).optimizer

    model = Classifier()
    data = DPLightningDataModule(Data())
    for _ in range(2):
        package.Trainer(max_epochs=1, barebones=True, accelerator="cpu").fit(model, data)
    assert steps_of(model.engine) == 2
    pickle.dumps(train(make()).loader)  # Lightning 2.6.0 goes on recording what is assigned to any loader.
    assert_two_clipped_steps(model)


def test_a_loader_serves_a_second_optimizer_only_if_it_had_none():
    given = DPDataLoader(rows(), sample_rate=0.5)
    first = make(loader=given)
    train(first._replace(loader=given))
    second = make(loader=first.loader)
    with pytest.raises(RuntimeError, match="no batch has been drawn"):
        train(second._replace(loader=first.loader))
    assert first.engine.accountant.history == [(1.0, 0.5, 2)]


class Configured(Dataset):
    value = 0.0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([self.value, get_worker_info().dataset is self, index])


def configure(worker_id):
    dataset = get_worker_info().dataset
    dataset.value = len(dataset) + isinstance(dataset, Configured)


@pytest.mark.parametrize("sampler", [None, [1, 2, 3, 5]])
def test_a_worker_is_given_the_users_own_data_set(sampler):
    run = make(loader=DataLoader(Configured(), 8, sampler=sampler, num_workers=1, worker_init_fn=configure))
    assert torch.cat(list(run.loader))[:, :2].unique(dim=0).tolist() == [[9, 1]]


@pytest.mark.filterwarnings("ignore:poisson_sampling is False")
@pytest.mark.parametrize("poisson_sampling", [True, False])
@pytest.mark.parametrize(
    ("size", "batch_size", "most"), [(500, 64, 8), (90, 40, 64), (103, 10, 4), (30, 30, 7)]
)
def test_a_split_loader_has_exactly_its_length(size, batch_size, most, poisson_sampling):
    run = make(loader=DataLoader(rows(size), batch_size), poisson_sampling=poisson_sampling)
    with BatchMemoryManager(
        data_loader=run.loader, max_physical_batch_size=most, optimizer=run.optimizer
    ) as parts:
        for _ in range(5):
            sizes = [len(x) for x, _ in parts]
            assert len(sizes) == len(parts)
            assert max(sizes) <= most
        train(run._replace(loader=parts))
    assert run.optimizer.updated
    assert steps_of(run.engine) == (len(run.loader) if poisson_sampling else 1)


class Critic(nn.Module):
    """A WGAN-GP critic, which returns each example's loss."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.score = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 1))

    def forward(self, real, fake):
        between = torch.lerp(real, fake, 0.3).requires_grad_()
        (slope,) = torch.autograd.grad(self.score(between).sum(), between, create_graph=True)
        return (self.score(fake) - self.score(real))[:, 0] + 10 * (slope.norm(dim=1) - 1) ** 2


def critics_loss(model, batch):
    return model(*batch).mean()


@pytest.mark.filterwarnings("ignore::dpsgd.SlowPathWarning")
class TestGradientPenalty:
    def test_it_matches_the_loop(self):
        data = TensorDataset(torch.randn(7, 3), torch.randn(7, 3))
        run = train(make(Critic(), DataLoader(data, 7), **EXACT), critics_loss, epochs=2)
        torch.testing.assert_close(weights(run.model), by_loop(Critic(), critics_loss, data, steps=2))

    @pytest.mark.parametrize("value", [0.0, 1e6, float("nan")])
    def test_one_row_moves_the_sum_by_at_most_the_bound(self, value):
        def total(real):
            loader = DataLoader(TensorDataset(real, real.cos()), len(real))
            run = train(make(Critic(), loader, **EXACT), critics_loss)
            return torch.cat([parameter.grad.flatten() for parameter in run.model.parameters()]) * len(real)

        real = torch.randn(7, 3)
        assert (total(torch.cat([torch.full((1, 3), value), real])) - total(real)).norm() <= 0.05 + 1e-6

    def test_an_empty_batch_is_a_step(self):
        loader = DataLoader(TensorDataset(torch.randn(9, 3), torch.randn(9, 3)), 1)
        run = make(Critic(), loader, PrivacyEngine(seed=0))
        sizes = []
        train(run, lambda model, batch: sizes.append(len(batch[0])) or critics_loss(model, batch))
        assert 0 in sizes
        assert steps_of(run.engine) == 9


class Discriminator(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.main = nn.Linear(3, 1)

    def forward(self, *images):
        return [self.main(image).sigmoid()[:, 0] for image in images]


def test_a_gan_trains_with_both_calls_in_one():
    def loss_fn(model, batch):
        real, _ = batch
        on_real, on_fake = model(real, generator(torch.ones(len(real), 2)).detach())
        return F.binary_cross_entropy(on_real, torch.ones(len(real))) - (1 - on_fake).log().mean()

    generator = nn.Linear(2, 3)
    run = make(Discriminator(), **EXACT)
    for _ in range(2):
        train(run, loss_fn)
        (score,) = run.model(generator(torch.ones(4, 2)))
        score.mean().backward()
    assert generator.weight.grad.any()
    torch.testing.assert_close(weights(run.model), by_loop(Discriminator(), loss_fn, rows(), steps=2))


@pytest.mark.parametrize("wrap_model", [True, False])
def test_the_hooks_say_whether_they_are_enabled(wrap_model):
    private = make(wrap_model=wrap_model).model
    for hooks in (private, copy.deepcopy(private)):
        assert hooks.hooks_enabled
        hooks.disable_hooks()
        assert not hooks.hooks_enabled
        hooks.enable_hooks()
        assert hooks.hooks_enabled
