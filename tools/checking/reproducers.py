"""A few standalone lines that end in a failing assertion while a mismatch lasts."""

import cmath

import torch
from torch import Tensor

from ...opinfos.samples.draws import is_inexact
from ...opinfos.spec import OpSpec
from .evaluation import Request
from .judging import Mismatch
from .source import Snippet, literal, tensor_source
from .targets.eager import Target


def reproducer(
    target: Target, spec: OpSpec, request: Request, semantics: str, mismatch: Mismatch, grad: bool
) -> str:
    """`grad` says whether the target ran with gradients, which can change what it compiles."""
    call, snippet = request.call, Snippet(request.call)
    lines = ["from math import inf, nan", "import torch"]
    for position, name in snippet.variables.items():
        x = call.args[position]
        lines.append(f"{name} = {tensor_source(x, grad and is_inexact(x.dtype))}")
    definition = target.source(spec, call, semantics, snippet)
    invocation = f"run({', '.join(snippet.names)})"
    if mismatch.kind == "error" and mismatch.wanted != "a result":
        wanted = "Exception" if mismatch.got == "a result" else mismatch.wanted
        body = [f"    {line}" for line in [*definition, invocation]]
        failure = f'    raise AssertionError("no error, but aten raises {mismatch.wanted}")'
        return "\n".join([*lines, "try:", *body, f"except {wanted}:", "    pass", "else:", failure])
    if mismatch.kind == "mutation":
        name = snippet.variables[mismatch.index[0]]
        lines.append(f"before = {name}.detach().clone()")
    lines += [*definition, f"result = {invocation}", *_assertion(request, snippet, mismatch, grad)]
    return "\n".join(lines)


def _assertion(request: Request, snippet: Snippet, mismatch: Mismatch, grad: bool) -> list[str]:
    kind, wanted = mismatch.kind, mismatch.wanted
    if kind == "error":
        return (
            ["result.backward(torch.ones_like(result))"]
            if grad
            else ["assert torch.is_tensor(result)"]
        )
    if kind in ("dtype", "shape"):
        return [f"assert result.{kind} == {wanted}, result.{kind}"]
    if kind == "strides":
        return [
            "strides = [s for s, n in zip(result.stride(), result.shape) if n > 1]",
            f"assert strides == {wanted}, strides",
        ]
    if kind in ("mutation", "aliasing"):
        name = snippet.variables[mismatch.index[0]]
        if kind == "aliasing":
            memory = "untyped_storage().data_ptr()"
            return [f"assert result.{memory} != {name}.{memory}"]
        return [f"assert str({name}.tolist()) == str(before.tolist()), {name}"]

    element = f"[{', '.join(map(str, mismatch.index))}]" if mismatch.index else ""
    lines = [*_derivative(request, snippet, mismatch), f"got = result{element}.item()"]
    if cmath.isnan(wanted):
        return [*lines, "assert got != got, got"]
    if kind == "zero-sign":
        return [*lines, f"assert repr(got) == {literal(wanted)!r}, got"]
    if mismatch.tolerance == 0 or cmath.isinf(wanted):
        return [*lines, f"assert got == {literal(wanted)}, got"]
    return [
        *lines,
        f"assert got == got and abs(got - {literal(wanted)}) <= {mismatch.tolerance:.3g}, got",
    ]


def _derivative(request: Request, snippet: Snippet, mismatch: Mismatch) -> list[str]:
    """Lines that replace `result` with the derivative in question."""
    quantity, case = mismatch.quantity, request.case
    if quantity.kind == "value":
        return []
    assert case is not None
    names = [snippet.variables[position] for position in quantity.by]

    def like(direction: Tensor, name: str) -> str:
        return f"{tensor_source(direction.to(torch.float32).contiguous())}.to({name})"

    tangent = like(case.tangent(quantity.by[0]), names[0])
    if quantity.kind == "tangent":
        function = f"lambda {names[0]}: run({', '.join(snippet.names)})"
        return [f"_, result = torch.func.jvp({function}, ({names[0]}.clone(),), ({tangent},))"]
    options = "create_graph=True, " * (quantity.kind == "second") + "materialize_grads=True"
    seeds = [like(case.cotangent, "result"), tangent]
    return [
        f"(result,) = torch.autograd.grad(result, {name}, {seed}, {options})"
        for name, seed in zip(names, seeds, strict=False)
    ]
