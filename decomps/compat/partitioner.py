"""Inductor's split of a joint graph into forward and backward. Importing this loads Inductor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves


@dataclass(frozen=True)
class Partitioner(CustomPartitionerFn):
    """Takes the tag of `in_backward_graph` off the forward's nodes, and then splits as usual.

    When Inductor folds a backward's `x * 1` or `x - 0` into `x`, it hands `x` that tag too.
    """

    chosen: CustomPartitionerFn | None
    """The user's own partitioner."""

    def __call__(
        self, gm: GraphModule, joint_inputs: Sequence[object], **kwargs: Any
    ) -> tuple[GraphModule, GraphModule]:
        results = tree_leaves(gm.graph.output_node().args)[: kwargs["num_fwd_outputs"]]
        forward = {node for node in results if isinstance(node, Node)}
        for node in reversed(gm.graph.nodes):
            tag = node.meta.get("partitioner_tag")
            if node in forward or node.op == "placeholder" or tag == "must_be_in_forward":
                forward.update(node.all_input_nodes)
                if tag == "must_be_in_backward":
                    node.meta["partitioner_tag"] = "is_forward"
        return (self.chosen or min_cut_rematerialization_partition)(gm, joint_inputs, **kwargs)

    def uuid(self) -> Any:
        return self.chosen.uuid() if self.chosen else "primrefs"
