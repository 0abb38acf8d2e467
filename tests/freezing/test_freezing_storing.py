"""Pickles and copies of frozen layers."""

import copy
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn

import sot
from sot_executor.freezing import pickles


class Tagger(nn.Layer):
    def __init__(self):
        super().__init__()
        self.table, self.lstm, self.norm = nn.Embedding(50, 64), nn.LSTM(64, 48), nn.BatchNorm1D(48, data_format="NLC")
        self.helper = SimpleNamespace(bias=self.norm.bias, owner=self)
        self.register_buffer("steps", paddle.zeros([], "int64"))
        self.register_forward_post_hook(self.count)

    def count(self, layer, inputs, result):
        self.steps += 1

    def forward(self, ids):
        return self.norm(self.lstm(self.table(ids))[0]) + self.helper.bias


def settled(layer, x):
    return [layer(x) for _ in range(3)][-1].numpy()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_duplicate_is_frozen_and_apart_and_gives_the_same_bits(duplicate):
    frozen, ids = sot.freeze(Tagger(), precision="int8"), paddle.randint(0, 50, [2, 3])
    expected, twin = settled(frozen, ids), duplicate(frozen)
    assert np.array_equal(settled(twin, ids), expected) and (int(frozen.steps), int(twin.steps)) == (3, 6)
    assert isinstance(twin, Tagger) and twin.helper.bias is twin.norm.bias is not frozen.norm.bias
    assert sot.explain(twin)(ids).weights == sot.explain(frozen)(ids).weights
    with pytest.raises(sot.FrozenError):
        twin.lstm.train()


STORED = pickle.dumps(sot.freeze(nn.Linear(128, 64), precision="int4"))


@settings(max_examples=30)
@given(st.integers(len(STORED) // 4, len(STORED) - 200), st.integers(0, 7))
def test_a_damaged_pickle_is_refused(position, bit):
    damaged = bytearray(STORED)
    damaged[position] ^= 1 << bit
    with pytest.raises((sot.FrozenError, pickle.UnpicklingError), match=r"damaged|truncated|invalid"):
        pickle.loads(damaged)


def test_a_later_format_is_refused(monkeypatch):
    monkeypatch.setattr(pickles, "FORMAT", 0)
    with pytest.raises(sot.FrozenError, match="stored in format 1, and this version reads format 0"):
        pickle.loads(STORED)


def test_paddle_saves_the_rounded_weights(tmp_path):
    frozen = sot.freeze(nn.Linear(64, 64), precision="int4")
    paddle.save(frozen.state_dict(), path := str(tmp_path / "weights"))
    assert np.array_equal(paddle.load(path)["weight"], frozen.weight)


def test_export_says_to_use_the_original(tmp_path):
    with pytest.raises(sot.ExportError, match="weight is a frozen weight"):
        sot.export(sot.freeze(nn.Linear(4, 4)), [paddle.ones([4])], tmp_path / "model")


def test_the_stored_sample_of_format_1_still_loads():
    """Its expected values were stored with it: the rounded weights, and what eager code computes from them."""
    frozen, ids, expected = pickle.loads((Path(__file__).parent / "format_1.pickle").read_bytes())
    ids, rows = paddle.to_tensor(ids), sot.explain(frozen)(paddle.to_tensor(ids)).weights
    assert {row.precision for row in rows} == {"float32", "bfloat16", "int8", "int4"}
    assert np.allclose(frozen(ids), expected, atol=1e-5) and np.allclose(settled(frozen, ids), expected, atol=0.05)
