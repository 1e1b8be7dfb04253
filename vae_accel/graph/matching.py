"""Matching trees of operators, looking through casts between float types."""

from typing import Any

from torch import fx

from vae_accel.graph.program import arguments_of, aten, is_call, value

_CASTS = (aten.to.dtype, aten._to_copy.default, aten.type_as.default)


def uncast(node: Any) -> Any:
    while is_call(node, *_CASTS) and all(
        value(end).is_floating_point() for end in (node, arguments_of(node)[0])
    ):
        node = arguments_of(node)[0]
    return node


def match(node: fx.Node, pattern: object) -> dict[str, Any] | None:
    """A pattern is `(target, *arguments)`, a `"$name"` for one and the same thing, or a literal."""
    found: dict[str, Any] = {}

    def fits(given: Any, wanted: object) -> bool:
        given = uncast(given)
        if isinstance(wanted, str) and wanted.startswith("$"):
            return bool(found.setdefault(wanted, given) == given)
        if not isinstance(wanted, tuple):
            return bool(given == wanted)
        target, *arguments = wanted
        return (
            is_call(given, target)
            and not given.kwargs
            and len(given.args) == len(arguments)
            and all(map(fits, given.args, arguments))
        )

    return found if fits(node, pattern) else None
