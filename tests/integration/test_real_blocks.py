"""Tiny blocks of four kinds of model, with every activation, norm and attention taken apart."""

import copy

import pytest
import torch
import torch.nn.functional as F
from edge_program import ops_in
from support import ALL_PRIMITIVES
from torch import nn
from torch._functorch.aot_autograd import aot_module
from torch.testing import assert_close

from primrefs import decomps

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")

LINEAR = {
    getattr(torch.ops.aten, name)
    for name in (
        *("mm", "addmm", "linear", "conv2d", "convolution", "convolution_backward", "mean"),
        *("t", "transpose", "unsqueeze", "flatten", "unflatten", "reshape", "_unsafe_view"),
        *("cat", "chunk", "split", "split_with_sizes", "slice_backward", "contiguous", "copy"),
        *("masked_fill", "scalar_tensor", "zeros_like", "logical_and", "adaptive_avg_pool2d"),
    )
}
"""All that may stay beside our primitives: linear maps, moves, and the masks of gradients."""


def heads(x, count):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def joined(x):
    return x.transpose(1, 2).contiguous().view(x.shape[0], x.shape[2], -1)


def linears(*shapes, bias=True):
    return [nn.Linear(*shape, bias=bias) for shape in shapes]


class Llama(nn.Module):
    """Grouped causal attention with rotary positions, and a gated feed-forward layer."""

    def __init__(self):
        super().__init__()
        self.norm, self.gain = nn.RMSNorm(16, 1e-6), nn.Parameter(torch.ones(16))
        self.q, self.k, self.v, self.out = linears((16, 16), (16, 8), (16, 8), (16, 16), bias=False)
        self.gate, self.up, self.down = linears((16, 24), (16, 24), (24, 16), bias=False)
        angles = torch.arange(6.0)[:, None] * torch.tensor([1, 0.01, 1, 0.01])
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def turned(self, x):
        return x * self.cos + torch.cat((-x[..., 2:], x[..., :2]), -1) * self.sin

    def forward(self, x):
        y = self.norm(x)
        q, k, v = self.turned(heads(self.q(y), 4)), self.turned(heads(self.k(y), 2)), self.v(y)
        y = F.scaled_dot_product_attention(q, k, heads(v, 2), is_causal=True, enable_gqa=True)
        x = x + self.out(joined(y))
        y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


class Bert(nn.Module):
    """Attention over a padded batch, a norm after each half, a pooler and a classifier."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out, self.pool = linears(*[(16, 16)] * 5)
        self.up, self.down = linears((16, 24), (24, 16))
        self.first, self.second = nn.LayerNorm(16, 1e-12), nn.LayerNorm(16, 1e-12)
        padding = torch.arange(6) >= torch.tensor([6, 4]).view(2, 1, 1, 1)
        self.mask = nn.Buffer(padding * torch.finfo().min)

    def forward(self, x):
        q, k, v = (heads(layer(x), 2) for layer in (self.q, self.k, self.v))
        x = self.first(x + self.out(joined(F.scaled_dot_product_attention(q, k, v, self.mask))))
        x = self.second(x + self.down(F.gelu(self.up(x))))
        return torch.tanh(self.pool(x)).log_softmax(-1)


class MobileNet(nn.Module):
    """An inverted residual of version 3, with squeeze and excitation."""

    def __init__(self):
        super().__init__()
        self.expand = nn.Sequential(
            *(nn.Conv2d(4, 8, 1, bias=False), nn.BatchNorm2d(8), nn.Hardswish(inplace=True)),
            *(nn.Conv2d(8, 8, 3, 1, 1, groups=8, bias=False), nn.BatchNorm2d(8), nn.ReLU6()),
        )
        self.excite = nn.Sequential(
            *(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 4, 1), nn.ReLU(inplace=True)),
            *(nn.Conv2d(4, 8, 1), nn.Hardsigmoid()),
        )
        self.project = nn.Sequential(
            nn.Conv2d(8, 4, 1, bias=False), nn.BatchNorm2d(4, momentum=0.01)
        )

    def forward(self, x):
        y = self.expand(x)
        return x + self.project(y * self.excite(y))


class Diffusion(nn.Module):
    """A residual convolution, then attention over the pixels and a GEGLU."""

    def __init__(self):
        super().__init__()
        self.residual = nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv2d(4, 4, 3, 1, 1))
        self.spatial, self.norm = nn.GroupNorm(2, 4, 1e-6), nn.LayerNorm(4)
        self.qkv, self.up, self.down = linears((4, 12), (4, 16), (8, 4))

    def forward(self, x):
        x = self.spatial(x + self.residual(x)).flatten(2).transpose(1, 2)
        q, k, v = (heads(y, 2) for y in self.qkv(x).chunk(3, -1))
        x = x + joined(F.scaled_dot_product_attention(q, k, v))
        value, gate = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(value * F.gelu(gate, approximate="tanh"))


TOKENS, IMAGE = (2, 6, 16), (2, 4, 3, 3)
BLOCKS = {
    "llama": (Llama, TOKENS, True),
    "bert": (Bert, TOKENS, True),
    "mobilenet": (MobileNet, IMAGE, True),
    "mobilenet in eval": (MobileNet, IMAGE, False),
    "diffusion": (Diffusion, IMAGE, True),
}


@pytest.fixture(params=BLOCKS)
def block(request):
    """A model whose weights and statistics are not their first ones, an input, and eager's step."""
    build, shape, training = BLOCKS[request.param]
    model, x = build(), torch.randn(shape) * 2
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.2
        model(x + 1)
    model.train(training)
    return model, x, step(reference := copy.deepcopy(model), reference, x)


def step(run, owner, x):
    x, parameters = x.clone().requires_grad_(), dict(owner.named_parameters())
    result = run(x)
    upstream = torch.arange(result.numel()).cos().view(result.shape)
    of_input, *others = torch.autograd.grad(result, [x, *parameters.values()], upstream)
    gradients = dict(zip(parameters, others, strict=True))
    return {"result": result, "input": of_input, **gradients, **dict(owner.named_buffers())}


def assert_same_step(got, wanted):
    assert_close(got, wanted, rtol=1e-4, atol=2e-5)


def assert_taken_apart(*graphs):
    for graph in graphs:
        assert not ops_in(graph) - ALL_PRIMITIVES - LINEAR


def test_under_use(block):
    model, x, wanted = block
    with decomps.use():
        assert_same_step(step(model, model, x), wanted)


def test_in_the_graphs_of_aot_autograd(block):
    (model, x, wanted), graphs = block, []

    def compiler(graph, inputs):
        graphs.append(graph)
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    traced = aot_module(model, compiler, decompositions=decomps.table("all"))
    assert_same_step(step(traced, model, x), wanted)
    assert len(graphs) == 2
    assert_taken_apart(*graphs)


def test_in_an_exported_program(block):
    model, x, wanted = block
    program = torch.export.export(model, (x,))
    assert ops_in(program.graph_module) - ALL_PRIMITIVES - LINEAR
    program = program.run_decompositions(decomps.table("all"))
    assert_taken_apart(program.graph_module)
    assert_same_step(step(module := program.module(), module, x), wanted)
