"""A few standalone lines that end in a failing assertion while a mismatch lasts."""

import cmath
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...opinfos.ops import SPECS
from ...opinfos.samples.draws import is_inexact
from ...opinfos.spec import OpSpec
from .evaluation import Request
from .judging import Mismatch
from .known import Failure
from .op_check import OpCheck
from .reports.results import NO_GRADIENT
from .source import Snippet, dtype_name, literal, tensor_source
from .targets.base import Target
from .targets.loading import variable_for
from .workers.runner import Runner

_IMPORTS = ("from math import inf, nan", "import torch")


def reproducer(
    target: Target | Runner,
    spec: OpSpec,
    request: Request,
    semantics: str,
    mismatch: Mismatch,
    grad: bool,
) -> str:
    """`grad` says whether the target ran with gradients, which can change what it compiles."""
    call, snippet = request.call, Snippet(request.call)
    lines = [*_IMPORTS]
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


def batch_reproducer(
    runner: Runner, spec: OpSpec, batch: Sequence[Request], semantics: str, grad: bool
) -> str:
    """For an error, a crash or a hang that none of the batch's samples shows alone."""
    backward = [
        "if live := [y for y in results if y.requires_grad]:",
        "    torch.autograd.backward(live, [torch.ones_like(y) for y in live])",
    ]
    calls = [replace(request, case=None) for request in batch]
    lines = runner.lines(spec, "batch_source", calls, semantics, grad)
    return "\n".join([*_IMPORTS, *lines, *backward * grad])


def replay(check: OpCheck, where: Failure) -> str:
    """The op's whole check again, for a fault that depends on the target's other calls."""
    runner, plan = check.runner, check.plan
    lines = ["from primrefs.tools import check"]
    lines += ["from primrefs.decomps import Profile"] if plan.profile else []
    target, op = repr(runner.target), repr(where.op)
    if not isinstance(runner.target, str):
        target = variable_for(runner.target)
        lines.append(f"# Define `{target}` as the target that was checked.")
    if SPECS.get(where.op) is not check.spec:
        op = "op"
        lines.append("# Define `op` as the op that was checked.")
    options = {
        "dtypes": [dtype_name(dtype) for dtype in plan.dtypes],
        "regions": list(plan.regions),
        "device": plan.device,
        "semantics": where.semantics,
        "seed": plan.seed,
        "timeout": runner.timeout,
        "profile": plan.profile,
    }
    keywords = ", ".join(f"{key}={value!r}" for key, value in options.items() if value)
    return "\n".join(
        [
            *lines,
            f"report = check({target}, ops=[{op}], {keywords})",
            f"found = [finding for finding in report.findings if finding.kind == {where.kind!r}]",
            "assert not found, found[0].got",
        ]
    )


def _assertion(request: Request, snippet: Snippet, mismatch: Mismatch, grad: bool) -> list[str]:
    kind, wanted = mismatch.kind, mismatch.wanted
    if wanted == "a result":
        upstream = (
            _like(request.case.cotangent, "result") if request.case else "torch.ones_like(result)"
        )
        backward = f"if result.requires_grad: result.backward({upstream})"
        return ["assert torch.is_tensor(result)", *[backward] * grad]
    if mismatch.got == NO_GRADIENT:
        return ["assert result.requires_grad"]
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
    tangent = _like(case.tangent(quantity.by[0]), names[0])
    if quantity.kind == "tangent":
        function = f"lambda {names[0]}: run({', '.join(snippet.names)})"
        return [f"_, result = torch.func.jvp({function}, ({names[0]}.clone(),), ({tangent},))"]
    options = "create_graph=True, " * (quantity.kind == "second") + "materialize_grads=True"
    seeds = [_like(case.cotangent, "result"), tangent]
    return [
        f"(result,) = torch.autograd.grad(result, {name}, {seed}, {options})"
        for name, seed in zip(names, seeds, strict=False)
    ]


def _like(direction: Tensor, name: str) -> str:
    return f"{tensor_source(direction.to(torch.float32).contiguous())}.to({name})"
