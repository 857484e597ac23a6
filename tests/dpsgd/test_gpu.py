"""What only a card can show."""

import copy
import math
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from accountants import SecureRandom
from dpsgd import SlowPathWarning, Trainer, UnsafeModel
from dpsgd.clipping.engine import Clipper, trainable
from dpsgd.data.batches import Batch
from dpsgd.kernels import dispatch
from dpsgd.kernels.operands import Factors, Term
from tests.dpsgd.clipping.test_zoo import route
from tests.oracle import assert_matches_loop, flat_sum, in_float64, influence, moved
from tests.zoo import CASES, Net

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Using padding='same'")]


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("name", CASES)
def test_the_zoo(name):
    model, loss_fn, batch = moved(*CASES[name](), "cuda")
    with route(name):
        wide_model, wide_batch = in_float64(model, batch)
        assert_matches_loop(wide_model, loss_fn, wide_batch, tolerance=1e-6)
        assert_matches_loop(model, loss_fn, batch, tolerance=5e-4)
        assert 0.999 <= influence(model, loss_fn, batch, row=1, max_grad_norm=1e-3) <= 1 + 1e-4


@pytest.mark.parametrize("name", ["resnet_groupnorm", "conv_transpose", "gpt2", "bert", "vit", "lora", "gru"])
@pytest.mark.parametrize("mode", ["bfloat16", "float16", "autocast"])
def test_half_precision(name, mode):
    model, loss_fn, batch = moved(*CASES[name](), "cuda")
    batch = tuple(t[[1, 1, 1]] for t in batch)
    exact, _ = flat_sum(model, loss_fn, batch, 1e-3)
    if mode != "autocast":
        dtype = getattr(torch, mode)
        model, batch = model.to(dtype), tuple(t.to(dtype) if t.is_floating_point() else t for t in batch)
    with torch.autocast("cuda", torch.bfloat16, enabled=mode == "autocast"):
        total, _ = flat_sum(model, loss_fn, batch, 1e-3)
    assert 0.995 * 3e-3 <= total.norm() <= 3e-3 * (1 + 1e-5)
    assert torch.cosine_similarity(total, exact, 0) > 0.95


def assorted():
    def run(m, ids, image):
        h = m.norm(m.table(ids) + m.conv(image * m.scale).flatten(2).mT + m.token)
        return F.linear(m.mix(h).tanh(), m.table.weight)

    model = Net(
        run, table=nn.Embedding(101, 64), conv=nn.Conv2d(3, 64, 3), norm=nn.LayerNorm(64),
        mix=nn.Linear(64, 64), token=nn.Parameter(torch.randn(64)),
    )  # fmt: skip
    model.register_buffer("scale", torch.tensor(0.5))
    return model.cuda(), (torch.randint(101, (200, 4)), torch.randn(200, 3, 4, 4))


def loss_fn(model, batch):
    return F.cross_entropy(model(*batch).flatten(0, 1), batch[0].flatten())


def trainer(model, dataset, loss_fn=loss_fn, **options):
    settings = dict(noise_multiplier=1.0, delta=1e-5, steps=50, batch_size=70, max_grad_norm=1.0, seed=0)
    return Trainer(model, torch.optim.SGD(model.parameters(), lr=0.1), dataset, loss_fn, **settings | options)


@contextmanager
def no_waiting():
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("data", ["device", "host", "items"])
@pytest.mark.parametrize(
    "options", [{}, dict(physical_batch_size=32, clipping="per_layer"), dict(cuda_graphs=True)], ids=str
)
def test_the_host_never_waits_in_a_step_and_the_data_may_be_anywhere(data, options):
    model, tensors = assorted()
    twin = copy.deepcopy(model)
    on_device = TensorDataset(*(t.cuda() for t in tensors))
    dataset = dict(device=on_device, host=TensorDataset(*tensors), items=list(zip(*tensors, strict=True)))[
        data
    ]
    settings = dict(noise_multiplier=0.0, batch_size=200) if data == "items" else {}  # These draw other keys.
    ours = trainer(model, dataset, **settings | options)
    plain = trainer(twin, on_device, **settings | options | dict(cuda_graphs=False))
    for _ in range(4):
        ours.step()
    with no_waiting():
        for _ in range(6):
            ours.step()
    for _ in range(10):
        plain.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-4)


def test_a_seeded_run_repeats_to_the_bit(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    model, tensors = assorted()
    twins = [copy.deepcopy(model) for _ in range(2)]
    for twin in twins:
        trainer(twin, TensorDataset(*tensors), steps=5).fit(progress=False)
    torch.testing.assert_close(*(twin.state_dict() for twin in twins), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["linear", "convolution"])
def test_one_more_row_does_not_change_how_the_others_are_rounded(kind, dtype):
    """The rows are copies of a few, so that a change in their rounding would add up."""
    if kind == "linear":
        rows = torch.randn(4, 2048)
        model = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 10))
    else:
        rows = torch.rand(4, 3, 12, 12)
        layers = nn.Conv2d(3, 32, 3), nn.GroupNorm(8, 32), nn.ReLU(), nn.Conv2d(32, 32, 3, 2), nn.Flatten()
        model = nn.Sequential(*layers, nn.Linear(512, 10))
    model, rows = model.to("cuda", dtype), rows.to("cuda", dtype)

    def clipped_sum(dataset, expected):
        options = dict(max_grad_norm=0.01, clipping="flat", rng=SecureRandom(), expected_size=expected)
        clipper = Clipper(model, call, trainable(model), **options)
        (total,) = clipper.run(lambda: [Batch.of((dataset,))])[0].buffers
        return total.double() / 0.01

    clipped_sum(rows, 4)  # The first examples of a shape measure its memory, in a pass of their own.
    for size in (16, 64, 128, 256, 512, 1024):
        dataset = rows[torch.randint(4, (size + 1,))]
        assert (clipped_sum(dataset, size) - clipped_sum(dataset[1:], size)).norm() <= 1.01


def test_a_default_device_changes_nothing():
    model, tensors = assorted()
    with torch.device("cuda"):
        ours = trainer(model, TensorDataset(*tensors), steps=5, cuda_graphs=True)
        ours.fit(progress=False)
    assert all(p.isfinite().all() for p in model.parameters())


def test_a_write_that_torch_does_not_see_is_refused_or_undone():
    def run(m, x):
        with torch._C.DisableTorchFunction():
            m.count.data.add_(m.sneaky)
        return m.map(x)

    for sneaky in (1, 0):
        model = Net(run, map=nn.Linear(3, 3), sneaky=sneaky)
        model.register_buffer("count", torch.zeros(2))
        ours = trainer(model.cuda(), TensorDataset(torch.randn(99, 3)), call)
        if sneaky:
            with pytest.raises(UnsafeModel, match="count"):
                ours.step()
        else:
            for step in range(6):
                model.sneaky = int(step > 3)
                ours.step()
        assert model.count.tolist() == [0, 0]


def call(model, batch):
    return model(*batch).sin()


def test_more_groups_than_a_cuda_grid_holds():
    model, x = nn.GroupNorm(32, 64).cuda(), torch.randn(2100, 64, 2, device="cuda")
    total, norms = flat_sum(model, call, (x,), 1.0, physical_batch_size=2112)
    expected = flat_sum(model.cpu(), call, (x.cpu(),), 1.0)
    torch.testing.assert_close((total.cpu(), norms.cpu()), expected, rtol=1e-3, atol=1e-3)


def test_running_out_of_memory_halves_the_batch():
    free, _ = torch.cuda.mem_get_info()

    def greedy(model, batch):
        size = (
            len(torch._C._functorch.get_unwrapped(batch[0]))
            if torch._C._functorch.is_batchedtensor(batch[0])
            else 1
        )
        torch.empty(100 * free * (size > 10), dtype=torch.uint8, device="cuda")
        return call(model, batch)

    model, batch = nn.Linear(3, 3).cuda(), (torch.randn(40, 3, device="cuda"),)
    with pytest.warns(SlowPathWarning, match="ran out of memory"):
        torch.testing.assert_close(flat_sum(model, greedy, batch, 0.1), flat_sum(model, call, batch, 0.1))


@pytest.mark.kernels
def test_offsets_past_two_to_the_31():
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB")
    run, size = dispatch.implementation, 2**31 // (64 * 4096) + 2
    x, weights = (
        torch.ones(size, 64, 4096, dtype=torch.bfloat16, device="cuda"),
        torch.zeros(size, device="cuda"),
    )
    x[-1], weights[-1] = 2, 1
    factors, squared = Factors(x, x[..., :16]), 4096 * 16 * 256**2
    assert run("gram_norms")(factors)[0][-1] == run("kept_norms")(factors)[1][-1] == squared
    assert run("add_products_")(torch.zeros(4096, 16, device="cuda"), factors, weights).unique().item() == 256
    assert run("small_norms")([x.flatten(1)])[0, -1] == 4 * 64 * 4096
    total = torch.zeros(64 * 4096, device="cuda")
    assert run("add_weighted_")([Term(total, x.flatten(1), None, 0)], weights[None])[0].unique().item() == 2
    assert run("norm_gradients")(x, x, 0.0, False)[0][-1].unique().item() == pytest.approx(128)
    assert run("pack")(x)[-1].unique().item() == 2
    del x, factors
    noise = run("noised_mean_")(torch.zeros(2**31 + 10**6, device="cuda"), bytes(32), 1.0, 1.0)
    assert noise[2**31 :].std().item() == pytest.approx(1, abs=0.01)
    assert abs(noise[2**31 :] @ noise[: 10**6]) < 5 * math.sqrt(10**6)
