"""While a CUDA graph is recorded, what has waited to be read goes on waiting."""

import contextlib
from unittest import mock

import torch
from support import leaf

from primrefs import tools
from primrefs.tools.watching.nans import ranges, tracer


@contextlib.contextmanager
def as_if_capturing():
    with mock.patch.multiple(
        torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True
    ):
        yield


def test_watch_reads_no_earlier_result_during_the_capture(monkeypatch):
    monkeypatch.setattr(ranges, "READ_AT_ONCE", set())
    monkeypatch.setattr(tracer, "non_finite", reads := mock.Mock(wraps=ranges.non_finite))
    with tools.watch():
        loss = leaf([1.0]).exp().sum()
        with as_if_capturing():
            loss.backward()
        assert not reads.called
    assert reads.called
