import copy
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dpsgd
from dpsgd.data.padding import Padding, as_padding
from tests.zoo import CASES


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.none() | st.integers(1, 5000))
def test_a_bucket_holds_its_row_and_wastes_little(length, max_length):
    bucket = Padding({0: 0}, max_length=max_length).bucket(length)
    assert length <= bucket <= max(length + 32, 1.125 * length)
    assert max_length is None or bucket <= max(max_length, length)


def test_every_kind_of_row_keeps_its_form():
    pad = Padding({0: -1}, multiple=3)
    Pair = namedtuple("Pair", "x y")
    assert pad(torch.tensor([5])).tolist() == pad([5]).tolist() == pad(np.array([5])).tolist() == [5, -1, -1]
    for kind in (tuple, list, lambda fields: Pair(*fields)):
        row = kind([torch.ones(2, 2), 7])
        padded = pad(row)
        assert type(padded) is type(row)
        assert (padded[0].tolist(), padded[1]) == ([[1, 1], [1, 1], [-1, -1]], 7)
        assert len(row[0]) == 2


@pytest.mark.parametrize(
    ("lengths", "buckets"), [((9, 3), (16, 16)), ((17, 3), (32, 32)), ((3, 70), (32, 96))]
)
def test_the_smallest_bucket_is_for_rows_that_are_short_in_every_field(lengths, buckets):
    row = Padding({0: 0, 1: 0})(tuple(map(torch.ones, lengths)))
    assert tuple(map(len, row)) == buckets


def test_fields_are_padded_by_their_own_lengths_on_the_chosen_side():
    row = Padding({"a": 0, "b": 9, "c": 0}, side="left", multiple=2)({"a": [1], "b": [1, 2, 3], "c": []})
    assert {key: value.tolist() for key, value in row.items()} == {
        "a": [0, 1],
        "b": [9, 1, 2, 3],
        "c": [0, 0],
    }
    assert row["c"].dtype == torch.int64


@pytest.mark.parametrize(
    ("fill", "row", "message"),
    [
        ({"ids": 0}, {"input_ids": [1]}, "'ids', but a row has 'input_ids'"),
        ({"label": 0}, {"label": 1}, "'label', which is one number"),
        ({"text": 0}, {"text": "secret"}, "'text', which is a str"),
        ({"ids": 0}, {"ids": [[1], [1, 2]]}, "'ids', which is a list"),
        ({"y": -100}, {"y": torch.ones(2, dtype=torch.uint8)}, r"padding\['y'\] is -100.*uint8"),
        ({"y": 0.5}, {"y": [1]}, r"padding\['y'\] is 0.5"),
        ({"y": None}, {}, r"padding\['y'\] is None"),
        (True, {}, "padding is True"),
    ],
)
def test_a_row_that_cannot_be_padded_is_refused_by_its_field(fill, row, message):
    with pytest.raises((TypeError, ValueError), match=message) as error:
        Padding(fill)(row)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("name", ["Bert", "Roberta"])
def test_rows_are_not_padded_beyond_a_models_positions(name):
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4, vocab_size=9)
    config = getattr(transformers, f"{name}Config")(max_position_embeddings=22, **sizes)
    model = getattr(transformers, f"{name}Model")(config)
    ids = as_padding({0: 3}, model)([5] * 17)
    assert len(ids) == {"Bert": 22, "Roberta": 20}[name]
    assert model(ids[None]).last_hidden_state.isfinite().all()


def test_padded_rows_train_as_the_rows_themselves_do_in_fewer_passes():
    torch.manual_seed(0)
    rows = [{"x": torch.randn(n, 3).double(), "mask": torch.ones(n)} for n in range(1, 21)]
    model = torch.nn.Linear(3, 2).double()

    def train(padding):
        trained = copy.deepcopy(model)
        lengths = set()

        def loss(model, batch):
            lengths.add(batch["x"].shape[1])
            return (model(batch["x"]).sin().sum(2) * batch["mask"]).sum() / batch["mask"].sum()

        optimizer = torch.optim.SGD(trained.parameters(), lr=1)
        settings = dict(batch_size=20, steps=1, max_grad_norm=0.5, noise_multiplier=0, delta=1e-5)
        dpsgd.Trainer(trained, optimizer, rows, loss, padding=padding, **settings).fit(progress=False)
        return trained.weight, lengths

    expected, _ = train(None)
    weight, lengths = train({"x": 7.0, "mask": 0})
    assert lengths == {16, 32}
    torch.testing.assert_close(weight, expected)


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_row_that_fills_its_bucket_shares_the_pass_of_the_others(name):
    model = CASES[name]()[0].double()
    rows = [
        {"input_ids": torch.randint(1, 9, (n,)), "attention_mask": torch.ones(n).long()} for n in (4, 3, 2)
    ]

    def loss(model, batch):
        return model(**batch).logits.flatten()[0]

    parameters = list(model.parameters())
    grads = [
        torch.autograd.grad(loss(model, {k: v[None] for k, v in row.items()}), parameters) for row in rows
    ]
    settings = dict(noise_multiplier=0, delta=1e-5, steps=9, batch_size=3, max_grad_norm=1e6)
    settings |= dict(
        padding=Padding({"input_ids": 0, "attention_mask": 0}, multiple=4), physical_batch_size=3
    )
    trainer = dpsgd.Trainer(model, torch.optim.SGD(parameters, lr=0), rows, loss, **settings)
    passes = []
    model.register_forward_pre_hook(lambda *_: passes.append(1))
    for _ in range(7):  # Until the routes have been compared.
        passes.clear()
        trainer.step()
    assert len(passes) == 1
    torch.testing.assert_close(
        [p.grad for p in parameters], [sum(own) / 3 for own in zip(*grads, strict=True)]
    )


def test_a_gpu_gets_fewer_buckets_and_none_past_a_table_of_positions(monkeypatch):
    model = torch.nn.Embedding(160, 4)
    monkeypatch.setattr(torch.nn.Parameter, "is_cuda", True)
    pad = as_padding({0: 0}, model)
    lengths = {length: len(pad(torch.ones(length))) for length in range(1, 161)}
    assert all(length <= padded <= 160 for length, padded in lengths.items())
    assert {lengths[length] for length in range(1, 129)} == {64, 128}
    assert len(as_padding(Padding({0: 0}, multiple=8), model)(torch.ones(9))) == 16
    assert len(as_padding(Padding({0: 0}, max_length=40), model)(torch.ones(9))) == 40
