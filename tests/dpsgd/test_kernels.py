"""The Triton kernels and their references, against float64 and against ChaCha20's specification."""

import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from scipy import stats

from accountants import SecureRandom
from dpsgd import SlowPathWarning, kernels
from dpsgd.kernels import reference
from dpsgd.noise import noised_mean_
from tests.oracle import assert_matches_loop
from tests.zoo import CASES

triton = pytest.importorskip("triton")
tl = triton.language

from dpsgd.kernels import triton_noise, triton_norms  # noqa: E402
from dpsgd.kernels.triton_noise import chacha20_words  # noqa: E402

pytestmark = pytest.mark.kernels

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
KEY = bytes(range(32))
both = pytest.mark.parametrize("module", [reference, triton_norms], ids=["reference", "triton"])
shapes = pytest.mark.parametrize("shape", [(0, 3, 4, 5), (1, 1, 1, 1), (3, 7, 5, 131), (2, 67, 70, 3)])


@pytest.fixture(autouse=True)
def _mend_the_old_interpreter(monkeypatch):
    """Triton 3.6 turns a loop bound into an int in a way that NumPy 2.4 no longer allows."""
    if triton.__version__.startswith("3.6"):
        interpreter = pytest.importorskip("triton.runtime.interpreter")
        patch = interpreter._patch_lang_tensor

        def mended(tensor, scope):
            patch(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        monkeypatch.setattr(interpreter, "_patch_lang_tensor", mended)


def factors(shape, strided):
    size, length, rows, columns = shape
    if strided:
        left, right = torch.randn(size, rows, length), torch.randn(size, length, 2 * columns)
        return left.to(DEVICE).mT, right.to(DEVICE)[..., ::2]
    return torch.randn(size, length, rows).to(DEVICE), torch.randn(size, length, columns).to(DEVICE)


@both
@shapes
@pytest.mark.parametrize("strided", [False, True])
def test_norms(module, shape, strided):
    left, right = factors(shape, strided)
    grads = left.double().mT @ right.double()
    squared = grads.square().sum((1, 2)).float()
    torch.testing.assert_close(module.gram_norms(left, right), squared, rtol=1e-5, atol=0)
    torch.testing.assert_close(module.tile_norms(left, right), (grads.float(), squared), rtol=1e-5, atol=1e-5)


@both
@pytest.mark.parametrize("width", [5, 3000])
@pytest.mark.parametrize("gap", [1e-6, 1e-3, 1e-1])
def test_the_gram_error_is_within_its_allowance(module, width, gap):
    # Constant rows, whose rounding errors all lean one way.
    values = torch.rand(2, 6, 1, 1).add(1).expand(2, 6, 1, width).to(DEVICE)
    left, right = torch.cat([values[0], -values[0]], 1), torch.cat([values[1], values[1] * (1 + gap)], 1)
    wide_left, wide_right = left.double(), right.double()
    truth = ((wide_left @ wide_left.mT) * (wide_right @ wide_right.mT)).sum((1, 2))
    scale = (wide_left.norm(dim=2) * wide_right.norm(dim=2)).sum(1).square()
    allowance = reference.gram_error(2, width, width, torch.float32) * scale
    assert ((module.gram_norms(left, right) - truth).abs() <= allowance).all()


@both
def test_a_broken_example_stays_in_its_own_norm(module):
    left, right = factors((3, 5, 6, 7), strided=False)
    left[1, 4, 5] = torch.nan
    assert module.gram_norms(left, right).isfinite().tolist() == [True, False, True]
    assert module.tile_norms(left, right)[1].isfinite().tolist() == [True, False, True]


@triton.jit
def _store_words(state_ptr, counters_ptr, out_ptr):
    lanes = tl.arange(0, 4)
    words = chacha20_words(state_ptr, tl.load(counters_ptr + lanes))
    for i in tl.static_range(12):
        tl.store(out_ptr + 4 * i + lanes, words[i].to(tl.int64))


def triton_words(key, counters, nonce):
    out = torch.zeros(12, 4, dtype=torch.int64, device=DEVICE)
    _store_words[(1,)](triton_noise.initial_state(key, DEVICE, nonce), counters.to(DEVICE), out)
    return out.cpu()


@pytest.mark.parametrize("words", [reference.chacha20, triton_words])
def test_chacha20(words):
    counters, nonce = [1 + (0x09000000 << 32), 0, 2**32 - 1, 2**32], (0x4A000000, 0)
    blocks = words(KEY, torch.tensor(counters), nonce).T.tolist()
    assert blocks[0][:4] == [0xE4E7F110, 0x15593BD1, 0x1FDD0F50, 0xC47120A3]  # RFC 8439, section 2.3.2.
    for counter, block in zip(counters, blocks, strict=True):
        openssl = Cipher(algorithms.ChaCha20(KEY, struct.pack("<QII", counter, *nonce)), None).encryptor()
        assert block == list(struct.unpack("<16I", openssl.update(bytes(64))))[: len(block)]


@pytest.mark.parametrize("size", [0, 1, 5, 8, 1029, 5000])
def test_noise_matches_its_reference_and_stays_in_bounds(size):
    values = torch.randn(size + 16, device=DEVICE)
    ours, expected = values.clone(), values.clone()
    triton_noise.noised_mean_(ours[8 : 8 + size], KEY, 2.0, 3.0)
    reference.noised_mean_(expected[8 : 8 + size], KEY, 2.0, 3.0)
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-5)


@pytest.fixture
def forced_on(monkeypatch):
    monkeypatch.setattr(kernels, "runs_on", lambda tensor: tensor.dtype == torch.float32)
    kernels._checked.cache_clear()
    yield
    kernels._checked.cache_clear()


@pytest.mark.parametrize(
    "name", ["module_called_twice", "tied_lm_head", "flattened_tokens", "resnet_groupnorm"]
)
def test_the_engine_on_the_kernels(forced_on, name):
    model, batch, loss_fn = CASES[name]()
    assert_matches_loop(model.to(DEVICE), loss_fn, tuple(t.to(DEVICE) for t in batch), tolerance=1e-4)
    assert kernels._checked.cache_info().currsize > 0


def test_each_launch_of_the_noise_kernel_has_a_new_key(forced_on):
    sums = torch.zeros(2, 10_000, device=DEVICE)
    noised_mean_(list(sums), std=4.0, divisor=2.0, rng=SecureRandom(seed=0))
    assert stats.kstest(sums.flatten().cpu() / 2, "norm").pvalue > 1e-3
    assert torch.corrcoef(sums)[0, 1].abs() < 0.05


def test_a_wrong_kernel_is_replaced_by_its_reference(forced_on, monkeypatch):
    monkeypatch.setattr(triton_noise, "noised_mean_", lambda total, key, std, divisor: total.div_(divisor))
    with pytest.warns(SlowPathWarning, match="noised_mean_"):
        total = kernels.noised_mean_(torch.zeros(10_000, device=DEVICE), KEY, 1.0, 1.0)
    assert total.std().item() == pytest.approx(1, abs=0.05)


def test_the_kernels_compile_for_real_cards(tmp_path):
    # In its own process, since the interpreter replaces Triton's compiler.
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.dpsgd.compile_kernels"]
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) == 6
