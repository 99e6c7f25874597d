"""Compiles one function under each backend named in `sys.argv`, and prints what came out.

It does not import primrefs: torch must find the backend by its entry point.
"""

import json
import math
import sys

import torch
from torch._dynamo.utils import counters

BACKENDS = {
    "stock": {},
    "aten": {"backend": "primrefs"},
    "stable": {"backend": "primrefs", "options": {"semantics": "stable"}},
}


def function(x):
    return x.logsumexp(1)


def probe(name):
    """Stock loses the first row's small term, and only stable gives the second a gradient."""
    x = torch.tensor([[0, -20], [-math.inf, -math.inf]], requires_grad=True)
    counters.clear()
    result = torch.compile(function, **BACKENDS[name])(x)
    result.sum().backward()
    return {
        "small_term": f"{result[0].item():.1e}",
        "masked_gradient": str(x.grad[1, 0].item()),
        "hit": counters["aot_autograd"]["autograd_cache_hit"] == 1,
    }


if __name__ == "__main__":
    print(json.dumps([probe(name) for name in sys.argv[1:]]))
