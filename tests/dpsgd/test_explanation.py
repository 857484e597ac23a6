import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dpsgd import SlowPathWarning, UnsafeModel, explain
from tests.oracle import flat_sum
from tests.zoo import CASES, Net


def loss_fn(model, batch):
    return model(*batch)


def case(name):
    model, batch, loss_fn = CASES[name]()
    return explain(model, loss_fn, batch)


def test_routes_and_costs():
    def run(m, ids):
        return F.linear(m.norm(m.table(ids)) * m.scale, m.table.weight)

    parts = dict(table=nn.Embedding(500, 40), norm=nn.LayerNorm(40), spare=nn.Linear(2, 2, bias=False))
    model = Net(run, scale=nn.Parameter(torch.ones(40)), **parts)
    model.norm.bias.requires_grad_(False)
    rows = explain(model, loss_fn, (torch.randint(500, (1, 3)),)).rows
    assert [(row.parameter, row.route, row.norm, row.bytes_held) for row in rows] == [
        ("scale", "stand-in for mul", "kept", 4 * 40),
        ("table.weight", "embedding, linear", "rows + Gram", 3 * (8 + 4 * (40 + 500 + 40))),
        ("norm.weight", "norm", "kept", 4 * 40),
        ("spare.weight", "unused", "", 0),
    ]


def test_a_large_stand_in_is_pointed_out():
    model = Net(lambda m, x: x @ (m.w * 2), w=nn.Parameter(torch.randn(300, 300)))
    (advice,) = explain(model, loss_fn, (torch.randn(2, 300),)).advice
    assert advice.startswith("w has no rule (stand-in for mul)")


@pytest.mark.parametrize(("name", "remedy"), [("moe_routing", "mask"), ("activation_checkpoint", "Turn")])
def test_the_loop_comes_with_its_reason_and_a_remedy(name, remedy):
    explanation = case(name)
    assert {row.route for row in explanation.rows} == {"loop"}
    assert remedy in str(explanation).splitlines()[-1]
    assert "(at zoo.py:" in explanation.advice[0]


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
