"""While a CUDA graph is recorded, what has waited to be read goes on waiting."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
from support import inf, leaf

from primrefs import decomps, tools
from primrefs.decomps.eager.guards import overflow
from primrefs.tools.watching.nans import ranges, tracer


@contextlib.contextmanager
def as_if_capturing():
    with mock.patch.multiple(
        torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True
    ):
        yield


def test_an_overflow_is_told_after_the_capture(monkeypatch):
    monkeypatch.setattr(overflow, "is_cheap_to_read", lambda x: False)
    block = contextlib.ExitStack()
    block.enter_context(decomps.use())
    torch.tensor([inf, 0]).softmax(0)
    with as_if_capturing(), warnings.catch_warnings(action="error"):
        block.close()
    with pytest.warns(RuntimeWarning, match=r"met \+inf"):
        overflow.read_devices()


def test_watch_reads_no_earlier_result_during_the_capture(monkeypatch):
    monkeypatch.setattr(ranges, "READ_AT_ONCE", set())
    monkeypatch.setattr(tracer, "non_finite", reads := mock.Mock(wraps=ranges.non_finite))
    with tools.watch():
        loss = leaf([1.0]).exp().sum()
        with as_if_capturing():
            loss.backward()
        assert not reads.called
    assert reads.called
