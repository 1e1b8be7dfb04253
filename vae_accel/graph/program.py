"""A captured step, and the few tools with which rewrites read and edit it."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash
from torch import Tensor, fx, nn
from torch.fx.node import map_arg

from vae_accel.tensors import digest

aten = torch.ops.aten


@dataclass
class Program:
    """A pure graph from `(latent, *state)` to `(frames, *state)`.

    Each node's `meta["val"]` has its shape and dtype at the largest batch. A constant's value is
    in `meta["constant"]`, and stays in full precision until the program is built.
    """

    graph: fx.Graph
    device: torch.device
    rewrites: Counter[str] = field(default_factory=Counter)
    free_axes: tuple[int, ...] = ()
    """Those of the latent's height and width that have no one size."""

    @property
    def any_size(self) -> bool:
        """If so, a rewrite must not rely on a height or width."""
        return bool(self.free_axes)

    @property
    def inputs(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node.op == "placeholder"]

    @property
    def output(self) -> fx.Node:
        return next(iter(reversed(self.graph.nodes)))  # type: ignore[no-any-return]

    @property
    def results(self) -> list[fx.Node]:
        return list(arguments_of(self.output)[0])

    def calls(self, *targets: object) -> Iterator[fx.Node]:
        """Nodes that call one of `targets`, or anything. The graph may be edited meanwhile."""
        for node in list(self.graph.nodes):
            if (
                node.op == "call_function"
                and node.users
                and (not targets or node.target in targets)
            ):
                yield node

    def copy(self) -> "Program":
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for node in self.graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            target = node.name if node.op == "get_attr" else node.target
            copies[node] = graph.create_node(node.op, target, args, kwargs, node.name)
            copies[node].meta = node.meta.copy()
        return Program(graph, self.device, self.rewrites.copy(), self.free_axes)

    def insert(
        self,
        before: fx.Node,
        target: Callable[..., Any],
        *args: Any,
        val: Any = None,
        **kwargs: Any,
    ) -> fx.Node:
        """Add a call. Without `val`, its result's shape comes from calling it on meta tensors."""
        name = getattr(target, "__name__", type(target).__name__).partition(".")[0].lower()
        with self.graph.inserting_before(before):
            node = self.graph.create_node("call_function", target, args, kwargs, name)
        node.meta["val"] = target(*map_arg(args, value), **kwargs) if val is None else val
        return node

    def insert_constant(self, before: fx.Node, tensor: Tensor, dtype: torch.dtype) -> fx.Node:
        with self.graph.inserting_before(before):
            node = self.graph.create_node("get_attr", "constant")
        node.target = node.name
        node.meta = {"constant": tensor, "val": blank(tensor.shape, dtype)}
        return node

    def insert_weights(self, before: fx.Node, *weights: Tensor | None) -> list[fx.Node | None]:
        """Constants in the dtype of the node that they are for."""
        dtype = value(before).dtype
        if self.device.type == "mps":  # it has no float64
            weights = tuple(None if w is None else w.float() for w in weights)
        return [
            None
            if w is None
            else self.insert_constant(before, w.contiguous().to(self.device), dtype)
            for w in weights
        ]

    def set_weight(self, conv: fx.Node, weight: Tensor) -> None:
        old = arguments_of(conv)[1]
        conv.update_arg(1, self.insert_constant(conv, weight, value(conv).dtype))
        self.discard(old)

    def replace(self, old: fx.Node, new: fx.Node, rewrite: str | None = None) -> None:
        """Put `new` in `old`'s place, drop what nothing uses any more, and count the rewrite."""
        old.replace_all_uses_with(new, lambda user: user is not new)
        self.discard(old)
        if rewrite is not None:
            self.rewrites[rewrite] += 1

    def discard(self, node: fx.Node) -> None:
        pending = [node]
        while pending:
            node = pending.pop()
            if not node.users and node.op != "placeholder" and node.meta:
                pending += node.all_input_nodes
                self.graph.erase_node(node)
                node.meta = {}

    def discard_unused(self) -> None:
        for node in reversed(list(self.graph.nodes)[:-1]):
            self.discard(node)

    def module(self) -> fx.GraphModule:
        """The program as a module, with each constant cast once."""
        root = nn.Module()
        for node in self.graph.nodes:
            if node.op == "get_attr":
                root.register_buffer(node.name, cast_constant(node))
        graph = self.copy().graph
        for node in graph.nodes:
            node.meta = {}
        return fx.GraphModule(root, graph).eval()

    def fingerprint(self, hashes_weights: bool = True) -> str:
        """A hash of the operators, their arguments, the shapes and every weight."""
        whole = xxhash.xxh3_128()
        index = {node: f"%{i}" for i, node in enumerate(self.graph.nodes)}
        for node in self.graph.nodes:
            target = node.target if node.op == "call_function" else node.op
            name = target if "aten" in str(target) else getattr(target, "__name__", target)
            called_with = map_arg((node.args, node.kwargs), index.get)
            call = f"{name}{called_with}{node.meta.get('val')}"
            whole.update(call.replace(repr(self.device), self.device.type).encode())  # on any rank
            if hashes_weights and (tensor := constant(node)) is not None:
                whole.update(digest(tensor).encode())
        return whole.hexdigest()

    def largest_activation(self) -> int:
        """In elements."""
        sizes = (value(node) for node in self.calls())
        return max((size.numel() for size in sizes if isinstance(size, Tensor)), default=1)


def blank(shape: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def value(node: fx.Node) -> Any:
    return node.meta["val"]


def constant(node: object) -> Tensor | None:
    return node.meta.get("constant") if isinstance(node, fx.Node) else None


def cast_constant(node: fx.Node) -> Tensor:
    return node.meta["constant"].to(value(node).dtype)  # type: ignore[no-any-return]


def full_precision(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def channels_last(tensor: Tensor) -> Tensor:
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.ndim)
    return tensor if layout is None else tensor.contiguous(memory_format=layout)


def arguments_of(node: fx.Node) -> tuple[Any, ...]:
    return node.args


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """An ATen call's arguments by name, defaults included."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def is_call(node: object, *targets: object) -> bool:
    return isinstance(node, fx.Node) and node.op == "call_function" and node.target in targets


def has_one_user(node: fx.Node) -> bool:
    """Whether exactly one operator reads the node, and does so once."""
    uses: list[fx.Node] = []
    for user in node.users:
        if not user.meta.get("proposed"):
            map_arg((user.args, user.kwargs), uses.append)
    return uses.count(node) == 1
