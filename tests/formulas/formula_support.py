"""Running a formula by each way that the pass is offered."""

import torch
from edge_program import Function

from primrefs import decomps
from primrefs.decomps.compiled.formulas.rewriting import rewrite_formulas

BACKEND = decomps.backend(lambda graph, inputs: graph, semantics="stable")


def exported(function, *inputs, dynamic=False):
    shapes = [dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in inputs]
    module = Function(lambda xs: function(*xs))
    return torch.export.export(module, ([*inputs],), dynamic_shapes=[shapes] if dynamic else None)


def stabilized(function, *inputs, dynamic=False, core=False):
    program = exported(function, *inputs, dynamic=dynamic)
    module = decomps.stabilize(program.run_decompositions() if core else program).module()
    return lambda *xs: module([*xs])


def compiled(function, *inputs, dynamic=False, backend=BACKEND):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)


def rewritten(function, *inputs, dynamic=False):
    """Dynamo's graph after the pass, on torch's kernels and without strong zeros."""

    def backend(graph, inputs):
        rewrite_formulas(graph)
        return graph

    return compiled(function, dynamic=dynamic, backend=backend)


def with_gradients(function, *inputs):
    """The result, and the gradient of each float input under an upstream that is not constant."""
    leaves = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in inputs]
    result = function(*leaves)
    upstream = (1 + torch.arange(result.numel()) % 3).view(result.shape).to(result.dtype)
    floats = [x for x in leaves if x.requires_grad]
    gradients = torch.autograd.grad(result, floats, upstream, materialize_grads=True)
    return [result.detach(), *gradients]


def assert_true(got, exact, ulp=8):
    """Values are judged one by one. A gradient is a sum of terms, of the upstream's size."""
    eps, tiny = torch.finfo(got[0].dtype).eps, torch.finfo(got[0].dtype).tiny
    for place, (ours, true) in enumerate(zip(got, exact, strict=True)):
        true = true.to(ours.dtype)
        floor = ulp * eps if place else tiny
        torch.testing.assert_close(ours, true, rtol=ulp * eps, atol=floor, equal_nan=True)
