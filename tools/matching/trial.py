"""One sample through the kernel, and the message if it fails."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import one_line, printable
from .bounds import Judge, Miss
from .calls import Tensors, attempt, call, gradients_of, has_nan
from .problem import parameters_of, same
from .samples import Sample

_SHOWN_TENSORS = 6
_SHOWN_VALUES = 40


class Trial:
    def __init__(self, judge: Judge, sample: Sample, regions: Sequence[str]) -> None:
        self.judge, self.problem, self.sample, self.regions = judge, judge.problem, sample, regions
        self.inputs = self._laid_out()
        self.upstreams: Tensors = {}
        self.originals = self._laid_out()
        """The inputs and upstream gradients again, where the kernel cannot change them."""

    def _laid_out(self) -> Tensors:
        inputs = self.problem.on_device(self.sample.inputs)
        return inputs | {name: layout(inputs[name]) for name, layout in self.sample.layouts.items()}

    def sources(self, wrt: Sequence[str]) -> Tensors:
        self.inputs = {n: x.detach().requires_grad_(n in wrt) for n, x in self.inputs.items()}
        return {n: x for n, x in (self.inputs | self.problem.parameters).items() if n in wrt}

    def run(self, wrt: Sequence[str]) -> None:
        problem, sample = self.problem, self.sample
        wanted = attempt(problem.reference.values, sample.inputs)
        # An infinity that makes the reference NaN is no mask, and nothing is owed for it.
        if not wanted or (sample.holds(torch.isinf) and has_nan(wanted)):
            return
        # Nor is a gradient owed once a result is NaN or has overflowed.
        rounded = [x.to(problem.dtypes[n]).where(x != -math.inf, 0) for n, x in wanted.items()]
        if not sample.upstream or not all(x.isfinite().all() for x in rounded):
            wrt = []
        sources = self.sources(wrt)
        with torch.set_grad_enabled(bool(wrt)):
            got = self._guarded("The kernel", call, problem.kernel, problem.arguments, self.inputs)
        expected = _forms((problem.dtypes[name], x.shape) for name, x in wanted.items())
        if (found := _forms((x.dtype, x.shape) for x in got.values())) != expected:
            raise self._failure(f"The kernel returned {found}, and the reference {expected}.")
        got = dict(zip(wanted, got.values(), strict=True))
        self._report(self.judge.values(sample, got, wanted))
        if wrt:
            self._backward(got, wanted, sources)

    def _backward(self, results: Tensors, exact: Tensors, sources: Tensors) -> None:
        problem, sample = self.problem, self.sample
        for name, x in problem.upstreams(sample.upstream, exact).items():
            layout = sample.upstream_layout if x.ndim else torch.clone
            self.upstreams[name] = layout(x.to(results[name].device, copy=True))
            self.originals[f"upstream of {name}"] = layout(x)
        wanted = attempt(problem.reference.gradients, sample.inputs, [*sources], self.upstreams)
        got = self._guarded("The backward", gradients_of, results, self.upstreams, sources)
        # The kernel need not use a parameter that is only the reference's.
        owed = {*got, *self.inputs, *parameters_of(problem.kernel)}
        wanted = {name: x for name, x in wanted.items() if name in owed}
        for name, x in wanted.items():
            if name not in got and x.nan_to_num().any():
                advice = "To check some inputs alone, give just those examples requires_grad=True."
                raise self._failure(f"The kernel gives no gradient for {name}.", advice)
        if wanted:
            got = {name: got.get(name, torch.zeros_like(sources[name])) for name in wanted}
            self._report(self.judge.gradients(sample, got, wanted, exact, self.upstreams))

    def _guarded(self, who: str, function: Callable[..., Tensors], *args: Any) -> Tensors:
        try:
            found = function(*args)
        except Exception as error:
            raise self._failure(f"{who} raised {one_line(error)}") from error
        given = [*self.inputs.values(), *self.upstreams.values()]
        for x, (name, original) in zip(given, self.originals.items(), strict=True):
            if not same(x, original):
                raise self._failure(f"{who} changed its {name}.")
        return found

    def _report(self, miss: Miss | None) -> None:
        if miss is None:
            return
        error = "NaN or inf on one side"
        if math.isfinite(miss.error):
            error = f"{abs(miss.got - miss.wanted):.3g}, which is {miss.error:.3g} ULP"
            error += f" where ulp={miss.allowed:.3g} is allowed"
        share = f"{miss.wrong} of {math.prod(miss.shape)} elements"
        raise self._failure(
            f"The kernel's {'gradient of ' * bool(self.upstreams)}{miss.name} is wrong.",
            f"  where:    {share}, the worst at {list(miss.at)}",
            f"  got:      {miss.got:.9g}",
            f"  wanted:   {miss.wanted:.9g}",
            f"  error:    {error}",
            miss=miss,
        )

    def _failure(self, summary: str, *details: str, miss: Miss | None = None) -> AssertionError:
        sample = self.sample
        lines = [summary, f'  input:    {sample.kind} (region "{sample.region}")']
        lines += [f"  upstream: {sample.upstream}"] * bool(self.upstreams)
        lines += [*details, "The failing example, whole in this error's `inputs`:"]
        for name, x in list(self.originals.items())[:_SHOWN_TENSORS]:
            strides = "" if x.is_contiguous() else f", strides {x.stride()}"
            part = self._part(x, miss) if miss else ()
            lines.append(f"  {name}: {_forms([(x.dtype, x.shape)])}{strides}")
            lines.append(f"    {list(part) or 'all'}: {_listed(x[part].flatten())}")
        others = [region for region in self.regions if region != sample.region]
        if others and sample.region != "ordinary":
            lines.append(f"If such input is out of the kernel's scope, pass regions={others}.")
        if "fully masked" in sample.kind:
            lines.append("To leave out just such rows, use a reference that gives NaN for them.")
        lines += ["To check values alone, pass gradients=False."] * bool(self.upstreams)
        error = AssertionError("\n".join(map(printable, lines)))
        vars(error)["inputs"] = self.originals
        return error

    def _part(self, x: Tensor, miss: Miss) -> tuple[int, ...]:
        """The index of the element or the row of `x` that lines up with the wrong element."""
        rank = max(x.ndim for x in self.inputs.values()) - (not self.problem.is_elementwise)
        agree = [a == b for a, b in zip(x.shape[:rank], miss.shape, strict=False)]
        return miss.at[: [*agree, False].index(False)]


def _forms(forms: Iterable[tuple[torch.dtype, torch.Size]]) -> str:
    return ", ".join(f"{dtype} of shape {tuple(shape)}" for dtype, shape in forms) or "no tensor"


def _listed(x: Tensor) -> str:
    digits = 5 if x.element_size() == 2 else 9
    shown = [f"{v:.{digits}g}" if type(v) is float else str(v) for v in x[:_SHOWN_VALUES].tolist()]
    if len(x) > _SHOWN_VALUES:
        shown[6:] = [f"... ({len(x)} values from {x.min().item():.5g} to {x.max().item():.5g})"]
    return ", ".join(shown)
