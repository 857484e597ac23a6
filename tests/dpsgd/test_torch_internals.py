"""Each private name of torch's exists in the installed version, and does what we assume."""

import subprocess
import sys
import warnings
from collections import OrderedDict

import pytest
import torch
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.overrides import TorchFunctionMode

from dpsgd import torch_internals as internals


class Calls(TorchFunctionMode):
    """Records each torch call, and the code that made it."""

    def __init__(self):
        super().__init__()
        self.functions = []
        self.callers = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.functions.append(func)
        self.callers.append(sys._getframe(1).f_code)
        return func(*args, **(kwargs or {}))


def test_foreach_operations_act_on_each_tensor():
    tensors = [torch.zeros(2), torch.zeros(1)]
    internals.foreach_copy_(tensors, [torch.tensor([3.0, 4.0]), torch.tensor([2.0])])
    assert [norm.item() for norm in internals.foreach_norm(tensors)] == [5, 2]

    internals.foreach_lerp_(tensors, [torch.zeros(2), torch.zeros(1)], 0.25)
    assert [tensor.tolist() for tensor in tensors] == [[2.25, 3], [1.5]]


def test_tree_leaves_opens_tuples_lists_and_dicts():
    assert internals.tree_leaves((1, [2, {"a": 3, "b": None}])) == [1, 2, 3, None]


def test_the_parts_of_vmap_add_up_to_vmap():
    x = torch.arange(6.0).reshape(3, 2)
    internals.load_vmap_decompositions()
    assert internals.current_transform_level() is None

    with internals.vmap_level(3, "error") as level:
        assert internals.current_transform_level() == level
        example = internals.add_batch_dim(x, 0, level)
        assert example.shape == (2,)
        assert internals.is_batched(example)
        assert not internals.is_batched(x)
        assert internals.unwrap(example) is x
        assert internals.unwrap(x) is x
        with internals.outside_vmap():
            assert internals.current_transform_level() is None
        sums = internals.remove_batch_dim(example.sum(), level, 3, 0)
        shared = internals.remove_batch_dim(torch.ones(2), level, 3, 0)

    assert torch.equal(sums, torch.vmap(torch.sum)(x))
    assert shared.shape == (3, 2)


def test_the_warning_of_a_vmap_fallback_can_be_switched_off():
    def without_batching_rule():
        torch.vmap(torch.histc)(torch.ones(2, 3))

    internals.set_vmap_fallback_warning(False)
    try:
        with warnings.catch_warnings(action="error"):
            without_batching_rule()
    finally:
        internals.set_vmap_fallback_warning(True)
    with pytest.warns(UserWarning, match="batching rule"):
        without_batching_rule()


def test_a_subclass_can_opt_out_of_torch_function():
    class Subclass(Tensor):
        __torch_function__ = internals.disabled_torch_function

    assert type(torch.ones(1).as_subclass(Subclass) + 1) is Tensor


def test_calls_can_be_hidden_from_modes_and_from_vmap():
    with Calls() as calls, internals.vmap_level(2, "error"), internals.without_interception():
        torch.rand(1)  # vmap would refuse it.
    assert calls.functions == []


def test_the_compiler_is_loaded_by_compiling_and_not_before():
    script = (
        "import torch; from dpsgd.torch_internals import compiler_is_loaded; "
        "assert not compiler_is_loaded(); torch.compile(abs, backend='eager'); assert compiler_is_loaded()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_mode_sees_data_being_read_and_set():
    x = torch.ones(1)
    with Calls() as calls:
        x.data = x.data
    assert calls.functions == [internals.GET_DATA, internals.SET_DATA]


def test_a_mode_sees_a_grad_scaler_multiply_the_loss():
    """``Forward`` refuses a scaler by this alone, and would stop refusing without a sign."""
    scaler = torch.amp.GradScaler("cpu")
    with Calls() as calls:
        scaler.scale(torch.ones(()))
    seen = list(zip(calls.functions, calls.callers, strict=True))
    assert (Tensor.mul, torch.amp.GradScaler.scale.__code__) in seen


def test_views_share_a_version_and_know_their_base():
    x = torch.zeros(2, 2)
    view = x[0][:1]
    assert internals.view_base(view) is x
    assert internals.view_base(x) is None

    before = internals.tensor_version(x)
    x.add(1)
    assert internals.tensor_version(x) == before
    view.add_(1)
    assert internals.tensor_version(x) > before


@pytest.mark.parametrize(
    ("register", "table"),
    [
        (Tensor.register_hook, internals.gradient_hooks),
        (Tensor.register_post_accumulate_grad_hook, internals.post_accumulate_grad_hooks),
    ],
)
def test_the_tables_of_a_tensors_hooks_are_live(register, table):
    x = torch.ones((), requires_grad=True)
    assert not table(x)
    calls = []
    register(x, calls.append)
    assert list(table(x).values()) == [calls.append]

    table(x).clear()
    x.exp().backward()
    assert calls == []


def test_saved_values_are_found_in_built_in_and_custom_nodes():
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

    x = torch.ones(2, requires_grad=True)
    for y in (x.sin(), Custom.apply(x)):
        assert any(value is x for value in internals.saved_values(y.grad_fn))


def test_the_base_classes_cover_their_layers():
    batch_norms = [nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm]
    instance_norms = [nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d]
    assert all(issubclass(layer, internals.BatchNormBase) for layer in batch_norms)
    assert all(issubclass(layer, internals.InstanceNormBase) for layer in instance_norms)
    assert not issubclass(nn.InstanceNorm2d, internals.BatchNormBase)
    assert issubclass(nn.CrossEntropyLoss, internals.LossBase)


def test_the_tables_of_a_module_are_live():
    module = nn.Module()
    weight = internals.parameter_table(module)["weight"] = nn.Parameter(torch.ones(1))
    mean = internals.buffer_table(module)["mean"] = torch.ones(1)
    assert module.get_parameter("weight") is weight
    assert module.get_buffer("mean") is mean

    module.first = module.second = nn.ReLU()
    assert list(internals.child_table(module)) == ["first", "second"]
    child = internals.child_table(module)["second"] = nn.Tanh()
    assert module.second is child


def test_the_hooks_of_a_module_are_found():
    layer = prune.identity(nn.Linear(1, 1), "bias")
    layer.register_forward_hook(print)
    (pruning,) = internals.forward_pre_hooks(layer).values()
    assert internals.pruned_name(pruning) == "bias"
    assert list(internals.forward_hooks(layer).values()) == [print]


def test_a_recurrent_layer_lists_its_weights():
    layer = nn.GRU(1, 1)
    assert getattr(layer, internals.RNN_FLAT_WEIGHTS)[0] is layer.weight_ih_l0
    assert internals.rnn_weight_lists(layer).keys() <= vars(layer).keys()


def test_module_versions_reach_load_state_dict():
    layer = nn.BatchNorm1d(1)
    weights = OrderedDict(layer.state_dict())
    del weights["num_batches_tracked"]
    layer.load_state_dict(weights)  # With no version, it is taken for a file from before that buffer.

    internals.copy_module_versions(layer.state_dict(), weights)
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        layer.load_state_dict(weights)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("traced", [False, True])
def test_the_attributes_of_torchscript_can_be_read_and_set(traced):
    model = nn.Sequential(nn.Linear(1, 1))
    model.register_buffer("mean", torch.zeros(1))
    script = torch.jit.trace(model, torch.ones(1)) if traced else torch.jit.script(model)

    compiled = internals.compiled_module(script)
    assert isinstance(compiled, internals.CompiledModule)
    attributes = internals.compiled_attributes(compiled)
    assert attributes["mean"] is compiled.getattr("mean")
    assert "0" not in attributes

    compiled.setattr("mean", torch.ones(1))
    assert script.mean.item() == 1


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="torch was built without CUDA")
def test_a_cuda_build_can_release_a_graphs_pool():
    assert callable(torch._C._cuda_endAllocateToPool)
    assert callable(torch._C._cuda_releasePool)


def test_the_mps_generator_can_be_asked_for():
    assert callable(torch.mps._get_default_mps_generator)
    if torch.backends.mps.is_available():
        assert internals.default_mps_generator().device.type == "mps"


def test_a_node_describes_its_arguments_and_its_outputs():
    node = torch.ones(2, 3, requires_grad=True).sum(1, keepdim=True).grad_fn
    assert internals.saved_value(node, "dim") == (1,)
    assert internals.saved_value(node, "weight") is None
    (output,) = internals.node_outputs(node)
    assert (tuple(output.shape), output.dtype, output.device.type) == ((2, 1), torch.float32, "cpu")
    assert internals.operator_arguments(torch.ops.aten.mse_loss.default) == ["self", "target", "reduction"]


def test_a_wrapper_sees_each_backward_pass_before_it_runs(monkeypatch):
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", torch.autograd._engine_run_backward)
    accumulates = []

    def doubling(run, roots, gradients, *args, **kwargs):
        accumulates.append(kwargs["accumulate_grad"])
        return run(roots, tuple(2 * gradient for gradient in gradients), *args, **kwargs)

    internals.wrap_backward(doubling)
    x = torch.ones(1, requires_grad=True)
    x.sum().backward()
    torch.autograd.grad(x.sum(), x)
    assert (x.grad.item(), accumulates) == (2, [True, False])


def test_one_saved_tensor_can_be_replaced_by_a_function_that_fetches_it():
    x = torch.ones(2, requires_grad=True)
    first = internals.next_node_number()
    y = x * torch.full((2,), 3.0)
    assert internals.node_number(y.grad_fn) == first

    (saved,) = (saved for saved in internals.saved_tensors(y.grad_fn) if saved.data is not None)
    saved.register_hooks(lambda tensor: lambda: torch.full((2,), 5.0), internals.call_packed)
    assert not any(value is internals.DROPPED for value in internals.saved_values(y.grad_fn))
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [5, 5]


def test_an_autograd_functions_forward_can_be_told_from_no_grad():
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * internals.in_autograd_function()

    assert Probe.apply(torch.ones(())) == 1
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not internals.in_autograd_function()
