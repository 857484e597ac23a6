"""The advice of each refusal about accountants, files, ranks and Opacus's other names leads to training."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence
from torch.utils.data import DataLoader, DistributedSampler

import accountants
import dpsgd
from dpsgd import opacus
from dpsgd.opacus import PrivacyEngine
from dpsgd.opacus.accountants import RDPAccountant, register_accountant, registry
from dpsgd.opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent
from dpsgd.opacus.accountants.utils import get_noise_multiplier
from dpsgd.opacus.adaptive_engine import PrivacyEngineAdaptiveClipping
from dpsgd.opacus.data_loader import DPDataLoader
from dpsgd.opacus.distributed import DifferentiallyPrivateDistributedDataParallel
from dpsgd.opacus.empty_batches import CollateFnWithEmpty
from dpsgd.opacus.schedulers import _GradClipScheduler, _NoiseScheduler
from dpsgd.opacus.utils.uniform_sampler import UniformWithReplacementSampler
from dpsgd.opacus.validators import ModuleValidator
from tests.dpsgd.opacus.advice import after, follow, ghost, in_parts, loader_of, net, trains
from tests.dpsgd.opacus.runs import Run, classify, make, rows, steps_of, train, weights
from tests.processes import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::dpsgd.SlowPathWarning", "ignore:poisson_sampling is False")


def doing(action):
    """Return a script that calls ``action(run)``, and then trains."""
    return dict(loop=after(action))


def fixed(**options):
    layers = nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)
    return dict(model=lambda: ModuleValidator.fix(copy.deepcopy(nn.Sequential(*layers)), **options))


def scheduled(base, **methods):
    return doing(lambda run: type("Scheduler", (base,), methods)(run.optimizer).step())


def with_history(history):
    def assign(run):
        run.engine.accountant.history = history
        run.engine.get_epsilon(1e-5)

    return doing(assign)


def calibrated(**options):
    return doing(lambda run: get_noise_multiplier(target_delta=1e-5, sample_rate=1.0, steps=1, **options))


def converted(orders, values):
    rdp = compute_rdp(q=0.1, noise_multiplier=1.0, steps=1, orders=values)
    return doing(lambda run: get_privacy_spent(orders=orders, rdp=rdp, delta=1e-5))


def loading(save, change=lambda content: content):
    def load(run):
        file = io.BytesIO()
        save(run, file)
        run.engine.load_checkpoint(path=io.BytesIO(change(file.getvalue())), module=run.model)

    return doing(load)


def save_checkpoint(run, path):
    run.engine.save_checkpoint(path=path, module=run.model)


def with_a_step_hook(run, loss):
    seen = []
    run.optimizer.attach_step_hook(lambda optimizer: seen.append(optimizer.params[0].grad.clone()))
    train(run, loss)
    assert seen[0].any()


def find_norms(run):
    _, norms = dpsgd.clipped_grad_sum(nn.Linear(3, 2), classify, rows().tensors, max_grad_norm=1.0)
    assert norms.shape == (12,)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(1, 2, batch_first=True)
        self.attention = nn.MultiheadAttention(2, 1, add_bias_kv=True, batch_first=True)

    def forward(self, x):
        states, _ = self.rnn(x[..., None])
        return self.attention(states, states, states)[0][:, -1]


SEEDED = dict(engine=partial(PrivacyEngine, seed=0))
ADAPTIVE = dict(engine=partial(PrivacyEngineAdaptiveClipping))
NAMES = DataLoader([(x, y, "name") for x, y in rows()], 12)
PACKED = pack_sequence([torch.ones(2), torch.ones(1)])


def empty_batch_of_names(run):
    collate = CollateFnWithEmpty(NAMES.collate_fn)
    collate([NAMES.dataset[0]])
    collate([])


# By the advice in the message: what is refused, and the script that takes the advice.
CASES = {
    # Options.
    "split them with BatchMemoryManager": (dict(max_batch_size=20), dict(loop=in_parts)),
    "can adapt; leave it out": (ADAPTIVE | dict(clipping="per_layer"), ADAPTIVE),
    "not an option of fix.*leave it out": (fixed(groups=2), fixed()),
    "give at most one": (fixed(num_groups=2, replace_bn_with_in=True), fixed(num_groups=2)),
    "must define get_noise_multiplier": (
        scheduled(_NoiseScheduler),
        scheduled(_NoiseScheduler, get_noise_multiplier=lambda self: 0.0),
    ),
    "must define get_max_grad_norm": (
        scheduled(_GradClipScheduler),
        scheduled(_GradClipScheduler, get_max_grad_norm=lambda self: 0.5),
    ),
    "multiple values for argument 'input'": (
        dict(model=lambda: nn.Linear(3, 2), loss=lambda model, batch: model(batch[0], input=batch[0])),
        dict(model=lambda: nn.Linear(3, 2), loss=lambda model, batch: model(input=batch[0]).mean()),
    ),
    r"generator was given.*seed=": (
        doing(
            lambda run: UniformWithReplacementSampler(
                num_samples=12, sample_rate=1, generator=torch.Generator()
            )
        ),
        SEEDED,
    ),
    "use DPDataLoader": (
        doing(empty_batch_of_names),
        dict(
            loader=partial(DPDataLoader.from_data_loader, NAMES),
            loss=lambda model, batch: classify(model, batch[:2]),
        ),
    ),
    "no batch has been drawn.*iterate over that loader": (doing(lambda run: run.optimizer.step()), {}),
    # Accountants and checkpoints.
    r"give an accountant's state_dict": (
        doing(lambda run: run.engine.accountant.load_state_dict(run.optimizer.state_dict())),
        doing(lambda run: run.engine.accountant.load_state_dict(RDPAccountant().state_dict())),
    ),
    "it must be a list of": (with_history([1.0, 0.1, 5]), with_history([(1.0, 0.1, 5)])),
    "give at least one order": (
        doing(lambda run: RDPAccountant().get_epsilon(1e-5, alphas=[])),
        doing(lambda run: RDPAccountant().get_epsilon(1e-5, alphas=[2])),
    ),
    "orders; give one for each": (converted([2, 3], [2]), converted([2, 3], [2, 3])),
    "each must be above 1": (converted([1], [2]), converted([2], [2])),
    "use the 'prv' accountant": (
        calibrated(target_epsilon=0.01, accountant="rdp"),
        calibrated(target_epsilon=0.01, accountant="prv"),
    ),
    "give one that save_checkpoint wrote": (
        loading(lambda run, file: torch.save(run.model.state_dict(), file)),
        loading(save_checkpoint),
    ),
    "restore it": (loading(save_checkpoint, lambda content: content[:-30]), loading(save_checkpoint)),
    r"load that into a new engine's accountant": (
        SEEDED | doing(lambda run: copy.deepcopy(run.engine)),
        SEEDED
        | doing(
            lambda run: run.engine.accountant.load_state_dict(train(make()).engine.accountant.state_dict())
        ),
    ),
    # Opacus's other names.
    r"per_sample_gradient_norms.*dpsgd\.clipped_grad_sum": (
        doing(lambda run: run.model.per_sample_gradient_norms),
        doing(find_norms),
    ),
    r"grad_samples.*dpsgd\.clipped_grad_sum": (
        doing(lambda run: run.optimizer.grad_samples),
        doing(find_norms),
    ),
    r"without forming grad_sample.*dpsgd\.clipped_grad_sum": (
        doing(lambda run: opacus.grad_sample.create_or_accumulate_grad_sample()),
        doing(find_norms),
    ),
    "use attach_step_hook": (doing(lambda run: run.optimizer.add_noise()), dict(loop=with_a_step_hook)),
    "the loader that PrivacyEngine.make_private returns": (
        doing(lambda run: opacus.optimizers.ddp_perlayeroptimizer.DistributedPerLayerOptimizer()),
        dict(clipping="per_layer", max_grad_norm=[1, 1]),
    ),
    "use the params of the optimizer": (
        doing(lambda run: opacus.optimizers.utils.params(run.optimizer)),
        doing(lambda run: run.optimizer.params),
    ),
    r"switch_generator.*seed=": (doing(lambda run: opacus.data_loader.switch_generator()), SEEDED),
    "use BatchMemoryManager": (
        doing(lambda run: opacus.utils.batch_memory_manager.BatchSplittingSampler()),
        dict(loop=in_parts),
    ),
    "use PRVAccountant": (
        doing(lambda run: opacus.accountants.analysis.prv.Domain()),
        dict(engine=partial(PrivacyEngine, accountant="prv")),
    ),
    "torch's own recurrent and attention layers": (
        doing(lambda run: opacus.layers.SequenceBias(2)),
        dict(model=Recurrent),
    ),
    "use torch's pad_packed_sequence": (
        doing(lambda run: opacus.utils.packed_sequences.compute_seq_lengths(PACKED.batch_sizes)),
        doing(lambda run: pad_packed_sequence(PACKED)),
    ),
    "also take a single layer": (
        doing(lambda run: opacus.validators.batch_norm.fix(nn.BatchNorm1d(8))),
        dict(model=lambda: nn.Sequential(nn.Linear(3, 8), ModuleValidator.fix(nn.BatchNorm1d(8)))),
    ),
}


@pytest.mark.parametrize("advice", CASES)
def test_the_advice_of_a_refusal_leads_to_training(advice):
    follow(advice, *CASES[advice])


def test_a_checkpoint_is_saved_once_its_folder_exists(tmp_path):
    script = doing(lambda run: save_checkpoint(run, tmp_path / "new/checkpoint.pt"))
    with pytest.raises(dpsgd.CheckpointError, match="check its folder"):
        trains(**script)
    (tmp_path / "new").mkdir()
    trains(**script)


def test_an_accountant_is_registered_as_its_refusals_say(monkeypatch):
    monkeypatch.setattr(registry, "_ACCOUNTANTS", dict(registry._ACCOUNTANTS))
    with pytest.raises(TypeError, match="a subclass of"):
        register_accountant("mine", object)
    with pytest.raises(ValueError, match="another name, or force=True"):
        register_accountant("prv", RDPAccountant)
    register_accountant("mine", RDPAccountant)
    register_accountant("prv", RDPAccountant, force=True)
    for name in ("mine", "prv"):
        assert isinstance(train(make(engine=PrivacyEngine(accountant=name))).engine.accountant, RDPAccountant)


def test_an_engine_for_each_kind_of_sampling_gives_an_event():
    engine = PrivacyEngine()
    for poisson_sampling in (True, False):
        options = dict(loader=DataLoader(rows(), 6), poisson_sampling=poisson_sampling)
        train(make(engine=engine, **options))
        assert accountants.epsilon(train(make(**options)).engine.accountant.event, delta=1e-5) > 0
    with pytest.raises(ValueError, match=r"an engine for each, or get_epsilon"):
        _ = engine.accountant.event
    assert engine.get_epsilon(1e-5) > 0


def test_a_given_noise_trains_by_make_private():
    model = nn.Linear(3, 2)
    arguments = dict(
        module=model, optimizer=torch.optim.SGD(model.parameters()), data_loader=DataLoader(rows(), 12)
    )
    arguments |= dict(noise_multiplier=1.0, max_grad_norm=1.0)
    engine = PrivacyEngine()
    with pytest.raises(TypeError, match="for that use make_private"):
        engine.make_private_with_epsilon(target_epsilon=1, target_delta=1e-5, epochs=1, **arguments)
    assert steps_of(train(Run(engine, *engine.make_private(**arguments))).engine) == 1


def test_a_criterion_trains_once_its_shapes_are_one():
    def regress(flatten):
        return lambda criterion, logits, tokens: criterion(flatten(logits[:, 0, :1]), tokens[:, 0].float())

    with (
        pytest.raises(ValueError, match="give them one shape"),
        pytest.warns(UserWarning, match="target size"),
    ):
        ghost(regress(lambda outputs: outputs), criterion=nn.MSELoss())
    ghost(regress(torch.flatten), criterion=nn.MSELoss())


def test_persistent_workers_serve_one_epoch_after_another():
    def side_by_side(run, loss):
        for _ in zip(run.loader, run.loader, strict=True):
            pass

    workers = dict(loader=loader_of(batch_size=6, num_workers=1, persistent_workers=True))
    follow("finish one epoch", workers | dict(loop=side_by_side), workers | dict(loop=for_two_epochs))


def for_two_epochs(run, loss):
    train(run, loss, epochs=2)


def as_a_rank():
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    wrapped = dict(model=lambda: DifferentiallyPrivateDistributedDataParallel(net()()))
    torchs = dict(model=lambda: nn.parallel.DistributedDataParallel(net()()))
    shards = dict(loader=loader_of(batch_size=6, sampler=DistributedSampler(rows())))

    def bound(value):
        return wrapped | doing(lambda run: setattr(run.optimizer, "max_grad_norm", value))

    follow("wrap it in Differentially", shards, shards | wrapped)
    follow("set it to True", wrapped | dict(poisson_sampling=False), wrapped)
    follow("every rank the whole data set", wrapped | dict(loader=DataLoader(rows(12 + rank), 12)), wrapped)
    follow("make every change.*on every rank", bound(1 + rank), bound(2))
    bare = wrapped["model"]()
    unwrapped = dict(model=lambda: bare, loop=lambda run, loss: train(run._replace(model=bare), loss))
    follow("use Differentially", torchs | dict(wrap_model=False), unwrapped | dict(wrap_model=False))
    follow("use Differentially", doing(lambda run: opacus.utils.fsdp_utils.FSDP2Wrapper(run.model)), wrapped)
    follow("sums over the ranks", doing(lambda run: opacus.distributed.average_gradients(run.model)), wrapped)
    return weights(train(make(wrapped["model"]())).model)


def test_the_advice_of_each_refusal_among_ranks_leads_to_one_model():
    first, second = on_ranks(2, as_a_rank)
    assert isinstance(first, torch.Tensor), first
    assert torch.equal(first, second)
