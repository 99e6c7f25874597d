"""Keeping the passes over a row in one loop on CPU. Importing this loads Inductor."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from torch._inductor.codegen.cpp import CppScheduling, OuterLoopFusedSchedulerNode

from ...refs.compat.missing_api import private_api, uses_private_api

with private_api():
    _stock_depth: Any = CppScheduling._get_outer_loop_fusion_depth


@uses_private_api
def _shared_depth(scheduling: Any, *nodes: Any) -> int:
    depth: int = _stock_depth(scheduling, *nodes)
    alone = (node for node in nodes if depth and not isinstance(node, OuterLoopFusedSchedulerNode))
    return 0 if any(sum(map(len, node.group[1])) == depth for node in alone) else depth


def rows_in_cache() -> AbstractContextManager[Any]:
    """Inductor joins a step on each row's total to the passes over the rows. It then finds that
    the step takes several rows at a time, and parts them all, so that each pass reads memory."""
    return mock.patch.object(CppScheduling, "_get_outer_loop_fusion_depth", _shared_depth)
