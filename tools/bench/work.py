"""What is timed: each op's calls, and the shapes and dtypes that they meet."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...opinfos.ops import SPECS

SHAPES = {
    "long rows": ((1024, 2048), 1),
    "short rows": ((65536, 32), 1),
    "outer dim": ((1024, 2048), 0),
    "odd sizes": ((1021, 2053), 1),
}
"""About two million elements each, and the dimension that an op over rows takes."""

DIM = object()


@dataclass(frozen=True)
class Work:
    """A call. Among its arguments `...` stands for a tensor, and `DIM` for the shape's dim."""

    name: str
    op: str
    args: tuple[Any, ...] = (...,)
    positive: bool = False
    """Whether it needs positive operands."""
    off_width: bool = False
    """Whether an elementwise op also gets the odd sizes."""

    @property
    def shapes(self) -> list[str]:
        if DIM in self.args:
            return list(SHAPES)
        return ["long rows", "odd sizes"] if self.off_width else ["long rows"]


def _plain(*ops: str, args: tuple[Any, ...] = (...,), **options: bool) -> list[Work]:
    return [Work(op, op, args, **options) for op in ops]


WORKS = [
    Work("clamp", "clamp", (..., -0.5, 0.5), off_width=True),
    *_plain("clamp_min", "clamp_max", args=(..., 0.5)),
    Work("clamp_min, tensor bound", "clamp_min", (..., ...)),
    *_plain("hardtanh", args=(..., -0.5, 0.5)),
    *_plain("relu", "nan_to_num"),
    *_plain("maximum", "minimum", args=(..., ...)),
    Work("x ** y", "pow", (..., ...), positive=True, off_width=True),
    *(
        Work(f"x ** {y}", "pow", (..., y), positive=True, off_width=y == 1.5)
        for y in (1.5, 2.5, 3.5, -1.5, 0.5, 2, 5, 1.75)
    ),
    Work("2 ** x", "pow", (2, ...)),
    *_plain("logsumexp", "softmax", "log_softmax", "logcumsumexp", args=(..., DIM)),
    *_plain("logaddexp", "logaddexp2", args=(..., ...)),
    *_plain("sigmoid", "logsigmoid", "softplus"),
    *_plain("xlogy", "xlog1py", args=(..., ...), positive=True),
    *_plain("entr", positive=True),
]


@dataclass(frozen=True)
class Task:
    work: Work
    shape: str = "long rows"
    dtype: torch.dtype = torch.float32
    backward: bool = True
    size: tuple[int, int] | None = None
    """In place of the shape's own size."""

    def applied(self, op: Callable[..., Tensor] | None = None) -> Callable[..., Tensor]:
        """The call as a function of its tensors, made with `op` or with torch's own."""
        function = op or SPECS[self.work.op].torch_op
        assert function is not None
        args = [SHAPES[self.shape][1] if x is DIM else x for x in self.work.args]
        slots = [position for position, x in enumerate(args) if x is ...]

        def call(*tensors: Tensor) -> Tensor:
            return function(
                *(tensors[slots.index(i)] if i in slots else x for i, x in enumerate(args))
            )

        return call

    def operands(self, device: str) -> list[Tensor]:
        """Ordinary values with no ties, at which all contenders must agree."""
        size, seeded = self.size or SHAPES[self.shape][0], torch.Generator().manual_seed(0)
        operands: list[Tensor] = []
        for _ in range(self.work.args.count(...)):
            if self.work.positive:
                x = (torch.rand(size, generator=seeded) * 3 + 0.2).to(self.dtype)
            else:
                x = torch.randn(size, generator=seeded).to(self.dtype)
                x = x.masked_fill((x.abs() == 0.5) | (x == 0), 0.25)
            operands.append(x.where(x != operands[0], x + 1) if operands else x)
        return [x.to(device).requires_grad_(self.backward) for x in operands]


def every_task(works: Sequence[Work]) -> Iterator[Task]:
    for work in works:
        for shape, dtype, backward in itertools.product(
            work.shapes, (torch.float32, torch.bfloat16), (False, True)
        ):
            yield Task(work, shape, dtype, backward)
