"""Reading examples: each one's tensors depend on it alone."""

import collections
import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import StackDataset, Subset, TensorDataset

from accountants import SecureRandom
from dpsgd.data import reader
from dpsgd.data.batches import flatten
from dpsgd.data.reader import Reader


def read(dataset, rows):
    batches = Reader(dataset).read(torch.tensor(rows, dtype=torch.int64), SecureRandom(), [])
    return [b.nest(t[:, 0] if b.stacked else t for t in b.load()) for b in batches]


def test_tensor_data_sets_are_gathered_in_bulk(monkeypatch):
    monkeypatch.setattr(TensorDataset, "__getitem__", None)
    nested = Subset(Subset(TensorDataset(torch.arange(10) * 10), [9, 7, 5, 3]), [-1, 0, 2])
    ((values,),) = read(nested, [0, 2])
    assert values.tolist() == [30, 50]


def test_a_subclass_keeps_its_own_indexing():
    class Negated(TensorDataset):
        def __getitem__(self, index):
            return -self.tensors[0][index]

    assert read(Negated(torch.arange(5)), [1, 4])[0].tolist() == [-1, -4]


def test_examples_are_grouped_by_shape_and_type_and_never_padded():
    items = [{"ids": [1, 2], "y": 0}, {"ids": [3], "y": 1}, {"ids": [4, 5], "y": 1}, {"ids": [6], "y": 0.5}]
    batches = [{key: value.tolist() for key, value in b.items()} for b in read(items, [0, 1, 2, 3])]
    assert batches == [
        {"ids": [[1, 2], [4, 5]], "y": [0, 1]},
        {"ids": [[3]], "y": [1]},
        {"ids": [[6]], "y": [0.5]},
    ]


def test_a_data_set_that_reuses_a_buffer_does_not_repeat_an_example():
    class Reusing(list):
        buffer = torch.zeros(1)

        def __getitem__(self, index):
            return self.buffer.fill_(index)

    assert read(Reusing(range(4)), [1, 2, 3])[0].tolist() == [[1], [2], [3]]


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(reader, "BLOCK_BYTES", 3 * 80)
    batches = read([(np.full(10, float(i))[::-1],) for i in range(7)], list(range(7)))
    assert [x[:, 0].tolist() for (x,) in batches] == [[0, 1, 2], [3, 4, 5], [6]]


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ((torch.zeros(5, 2), torch.zeros(5)), "TensorDataset"),
        ({"x": torch.zeros(5)}, "a dict for each example"),
        (iter([1]), "len"),
        ([{"x": 1, "name": "a"}], r"dataset\[i\]\['name'\] is a str"),
    ],
)
def test_unusable_data_sets(dataset, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read(dataset, [0])


Pair = collections.namedtuple("Pair", ["first", "second"])

# Neighbours differ in one respect, or give one tensor in different forms.
VALUES = [
    *(1, 2**62 + 1, True, 0.1, np.int64(3), np.float32(0.5), np.float64(0.1), torch.tensor(4), None),
    *([], [1, 2**62 + 1], [True, False], [True, 2], [1, 0.1], [np.int64(1), 2], [[1, 2]], [[1.5, 2]]),
    *(np.array([5, 6]), np.array([5, 6], np.int32), np.arange(4).reshape(2, 2).T, np.arange(2.0)[::-1]),
    *(torch.tensor([7, 8]), torch.ones(2, requires_grad=True), torch.ones(2, dtype=torch.bfloat16)),
    *((1, 2), Pair(1, 2), [1, None], {"a": 1}, {"b": 1}, collections.UserDict(a=2), range(2)),
]


def contents(value):
    tensors = []
    nesting = flatten(value, tensors, "value")
    return nesting, [(tensor.dtype, tensor.tolist()) for tensor in tensors]


@pytest.mark.parametrize("container", [list, collections.UserList])
def test_a_row_is_what_it_would_be_alone_whichever_rows_are_read_with_it(container):
    for pair in itertools.product(VALUES, repeat=2):
        dataset = container({"row": row, "value": value} for row, value in enumerate(pair))
        found = {}
        for batch in Reader(dataset).read(torch.arange(2), SecureRandom(), []):
            assert not any(tensor.requires_grad for tensor in batch.tensors)
            for example in zip(*batch.load(), strict=True):
                found[int(example[0])] = contents(batch.nest(tensor[0] for tensor in example))
        assert found == {row: contents(value) for row, value in enumerate(dataset)}


@pytest.mark.parametrize("buffer", [[0], np.zeros(1, np.int64), [[0]]])
def test_a_reused_list_or_array_does_not_repeat_an_example(buffer):
    def pad(row):
        innermost = buffer[0] if isinstance(buffer[0], list) else buffer
        innermost[0] = row
        return {"x": buffer}

    (batch,) = Reader([1, 2, 3], pad=pad).read(torch.arange(3), SecureRandom(), [])
    assert batch.load()[0].flatten().tolist() == [1, 2, 3]


@pytest.mark.parametrize("late", ["text", np.array(["text"]), [1, "text"], 2**70])
def test_a_bad_value_in_a_later_row_is_refused(late):
    with pytest.raises(TypeError, match=r"dataset\[i\].* cannot become a tensor"):
        read([{"x": 1}, {"x": late}], [0, 1])


def test_a_hugging_face_transform_is_given_one_row_at_a_time():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"ids": [[i] * (1 + i % 2) for i in range(150)]})
    short, long = read(table, list(range(150)))
    assert short["ids"].tolist() == [[i] for i in range(0, 150, 2)]
    assert long["ids"].tolist() == [[i, i] for i in range(1, 150, 2)]

    counting = table.with_transform(lambda rows: {"rows": [len(rows["ids"])] * len(rows["ids"])})
    assert read(counting, [0, 1, 2])[0]["rows"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("stack", [lambda x, y: StackDataset(x=x, y=y), StackDataset], ids=["dict", "tuple"])
def test_columns_of_tensors_are_gathered_as_their_rows_would_be(stack):
    x, y = torch.randn(9, 2, 3), torch.arange(9)
    (gathered,) = read(stack(x, y), [7, 0, 4])
    (one_by_one,) = read(stack(list(x), list(y)), [7, 0, 4])
    assert type(gathered) is type(one_by_one)
    torch.testing.assert_close(gathered, one_by_one, rtol=0, atol=0)
