import io
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from dpsgd import SlowPathWarning, UnsafeModel, clipped_grad_sum, explain
from dpsgd.clipping.sums import ClippedSum
from dpsgd.torch_internals import tree_leaves
from tests.oracle import flat_sum
from tests.zoo import CASES, Net


def loss_fn(model, batch):
    return model(*batch)


def case(name):
    model, batch, loss_fn = CASES[name]()
    return explain(model, loss_fn, batch)


class Allocations(TorchDispatchMode):
    """Follows the memory behind every tensor that torch returns."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return result

    def live_bytes(self):
        return sum(size for storage, size in self.sizes.items() if not storage.expired())


def measured_bytes_held(model, example, monkeypatch):
    """How much more memory is alive, when the gradients are about to be summed, for each further example."""

    def live_bytes(batch_size):
        readings = []

        def measure(self, gradients, size, num_real):
            readings.append(allocations.live_bytes())
            return torch.zeros(size)

        batch = (example.expand(batch_size, -1),)
        with monkeypatch.context() as patch, Allocations() as allocations:
            patch.setattr(ClippedSum, "add_batch", measure)
            clipped_grad_sum(model, loss_fn, batch, max_grad_norm=1.0, physical_batch_size=batch_size)
        (reading,) = readings
        return reading

    live_bytes(2)  # The first pass is also compared with the loop.
    return live_bytes(5) - live_bytes(4)


def test_routes_and_costs(monkeypatch):
    def run(m, ids):
        return F.linear(m.norm(m.table(ids)) * m.scale, m.table.weight)

    parts = dict(table=nn.Embedding(500, 40), norm=nn.LayerNorm(40), spare=nn.Linear(2, 2, bias=False))
    model = Net(run, scale=nn.Parameter(torch.ones(40)), **parts)
    model.norm.bias.requires_grad_(False)
    ids = torch.randint(500, (1, 3))
    rows = explain(model, loss_fn, (ids,)).rows
    assert [(row.parameter, row.route, row.norm) for row in rows] == [
        ("scale", "stand-in for mul", "kept"),
        ("table.weight", "embedding, linear", "rows + Gram"),
        ("norm.weight", "norm", "kept"),
        ("spare.weight", "unused", ""),
    ]

    measured = {}
    for row in rows:
        model.requires_grad_(False)
        model.get_parameter(row.parameter).requires_grad_()
        measured[row.parameter] = measured_bytes_held(model, ids, monkeypatch)
    bookkeeping = measured["spare.weight"]  # Row numbers and the like, which every pass has.
    for row in rows:
        # An example's squared norm and its allowance, of 4 bytes each, are not reported.
        assert 0 <= measured[row.parameter] - bookkeeping - row.bytes_held <= 8, row


def test_a_large_stand_in_is_pointed_out():
    model = Net(lambda m, x: x @ (m.w * 2), w=nn.Parameter(torch.randn(300, 300)))
    (advice,) = explain(model, loss_fn, (torch.randn(2, 300),)).advice
    assert advice.startswith("w has no rule (stand-in for mul)")


def test_the_loop_comes_with_its_reason_and_a_remedy():
    explanation = case("moe_routing")
    assert {row.route for row in explanation.rows} == {"loop"}
    assert "mask" in str(explanation).splitlines()[-1]
    assert "(at zoo.py:" in explanation.advice[0]


def test_each_module_that_loops_is_named_with_its_share_of_the_time(monkeypatch):
    clock = io.StringIO()  # A module that takes turns may not change a list.
    monkeypatch.setattr(time, "perf_counter", clock.tell)

    def taking(seconds):
        def run(m, x):
            scale = x.sum().item()
            clock.write("." * seconds)
            return x * scale

        return Net(run)

    model = nn.Sequential(nn.Linear(3, 3), taking(1), nn.Linear(3, 3), taking(3))
    explanation = explain(model, loss_fn, (torch.randn(4, 3),))
    assert [(loop.module, loop.share) for loop in explanation.loops] == [("3", 0.75), ("1", 0.25)]
    assert explanation.advice[0].startswith("3 runs one example at a time, and takes 75%")
    assert {row.route for row in explanation.rows} == {"linear"}


def test_a_module_that_makes_the_whole_model_loop_is_named():
    model = nn.Sequential(nn.Linear(3, 3), Net(lambda m, x: x[x > -99][1:]))
    (loop,) = explain(model, loss_fn, (torch.randn(4, 3),)).loops
    assert (loop.module, loop.share) == ("1", None)
    assert "dynamic shape" in loop.reason


def test_each_branch_is_shown():
    def run(m, x):
        return m.a(x) if x.sum() > 0 else m.b(x) * x.sum().item()

    model, batch = Net(run, a=nn.Linear(1, 1), b=nn.Linear(1, 1)), (torch.tensor([[-1.0], [1], [-2], [2]]),)
    assert [row.route for row in explain(model, loss_fn, batch).rows] == ["linear, loop"] * 2 + ["loop"] * 2
    with pytest.warns(SlowPathWarning):  # Explaining does not use up the warning.
        flat_sum(model, loss_fn, batch, 1.0)


@pytest.mark.parametrize("name", ["gpt2", "bert", "lstm", "transformer_encoder_layer", "resnet_groupnorm"])
def test_stock_layers_all_have_rules(name):
    assert "stand-in" not in str(case(name))


def test_bad_input():
    with pytest.raises(UnsafeModel, match="replace_batchnorm"):
        explain(nn.BatchNorm1d(3), loss_fn, (torch.ones(2, 3),))
    with pytest.raises(ValueError, match="batch has 0 examples"):
        explain(nn.Linear(3, 3), loss_fn, (torch.ones(0, 3),))


def embedded(model, batch):
    return model(batch["ids"]).sum()


RAGGED = [{"ids": torch.ones(1 + row % 60, dtype=torch.long)} for row in range(240)]


def test_rows_of_many_lengths_are_noticed_until_they_are_padded():
    model = nn.Embedding(3, 2)
    slow = explain(model, embedded, dataset=RAGGED)
    assert slow.advice[0].startswith("A sample of 240 rows has 60 shapes")
    assert "padding=" in slow.advice[0]
    assert slow.rows[0].route == "embedding"
    assert not explain(model, embedded, dataset=RAGGED, padding={"ids": 0}).advice

    with_tags = [row | {"tags": row["ids"]} for row in RAGGED]
    (advice,) = explain(model, embedded, dataset=with_tags, padding={"ids": 0}).advice
    assert "Name every field" in advice


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_gets_a_note_and_others_do_not(side):
    def notes(ids):
        return explain(nn.Embedding(3, 2), embedded, {"ids": ids}).notes

    rows = [row["ids"] for row in RAGGED[:8]]
    assert "dataset=" in notes(nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side))[0]
    assert not notes(torch.eye(8).long())
    assert not notes(torch.zeros(8, 5).long())
    assert not notes(torch.randint(2, (8, 20), generator=torch.Generator().manual_seed(0)))


def test_a_data_set_is_explained_as_its_batch_is():
    model, x = nn.Linear(3, 2), torch.randn(5, 3)
    assert explain(model, loss_fn, torch.utils.data.TensorDataset(x)) == explain(model, loss_fn, (x,))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either a batch or dataset="),
        ({"batch": RAGGED}, "give it as dataset="),
        ({"dataset": []}, "dataset has 0 rows"),
        ({"batch": RAGGED[0], "padding": {"ids": 0}}, "padding is for the rows of a data set"),
    ],
)
def test_wrong_ways_to_give_rows(arguments, message):
    with pytest.raises(ValueError, match=message):
        explain(nn.Embedding(3, 2), embedded, **arguments)
