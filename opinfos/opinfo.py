"""An op's spec as a torch `OpInfo`. Only this module imports torch's test machinery."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.common_dtype import _dispatch_dtypes
from torch.testing._internal.opinfo.core import ErrorInput, OpInfo, SampleInput

from .samples.draws import build_args, is_inexact
from .samples.regions import SMOOTH_REGIONS


class ExactOpInfo(OpInfo):
    """`sample_inputs` are smooth and `reference_inputs` are all. A sample's name is its region."""

    def __init__(self, spec: Any) -> None:
        """`spec` is an `OpSpec`, whose module imports this one."""
        self.spec, order = spec, spec.oracle.order
        # An OpInfo with a torch op's name adopts torch's own variants unless it is told of none.
        kinds = ("inplace", "method", "operator", "inplace_operator")
        variants: dict[str, Any] = {f"{kind}_variant": None for kind in kinds}
        super().__init__(
            spec.name,
            # OpInfo deep-copies its arguments, which a custom op does not survive.
            op=lambda *args, **kwargs: spec.op(*args, **kwargs),
            aten_name=spec.aten_name or spec.name,
            dtypes=_dispatch_dtypes(spec.dtypes),
            sample_inputs_func=functools.partial(_sample_inputs, regions=SMOOTH_REGIONS),
            reference_inputs_func=_sample_inputs,
            error_inputs_func=_error_inputs,
            supports_out=spec.supports_out,
            supports_autograd=order > 0,
            supports_gradgrad=order > 1,
            supports_forward_ad=order > 1,
            supports_fwgrad_bwgrad=order > 1,
            **variants,
        )
        self.op, self.inplace_variant = spec.op, spec.inplace_variant


def _sample_inputs(
    op: ExactOpInfo,
    device: Any,
    dtype: torch.dtype,
    requires_grad: bool = False,
    *,
    regions: Sequence[str] | None = None,
    seed: int = 0,
    **unused: Any,
) -> Iterator[SampleInput]:
    for region, (args, kwargs) in op.spec.calls(device, dtype, seed):
        if regions is None or region in regions:
            tensors = [x for x in args if isinstance(x, Tensor)]
            for x in tensors:
                x.requires_grad_(requires_grad and is_inexact(x.dtype))
            # Only an in-place form asks this, and other ops' tensors need not broadcast.
            broadcasts = op.spec.inplace_variant is not None and (
                getattr(args[0], "shape", None) != torch.broadcast_tensors(*tensors)[0].shape
            )
            yield SampleInput(
                args[0], args=args[1:], kwargs=kwargs, name=region, broadcasts_input=broadcasts
            )


def _error_inputs(op: ExactOpInfo, device: Any, **unused: Any) -> Iterator[ErrorInput]:
    for bad in op.spec.bad_calls_on(device):
        first, *rest = build_args(bad.args, bad.dtype, device)
        sample = SampleInput(first, args=tuple(rest), name="errors")
        yield ErrorInput(sample, error_type=bad.error, error_regex=bad.message)
