"""The names that a function's code can read or write."""

import dis
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from types import CodeType

from vae_accel.cache import make_key

_MUTATING_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "extend", "insert", "pop", "popleft", "remove"}
    | {"setdefault", "update"}
)
_DYNAMIC_LOOKUPS = frozenset(
    {"getattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"}
)


@dataclass(frozen=True)
class CodeSummary:
    """Covers every branch, and the functions and comprehensions that are nested in the code."""

    global_names: frozenset[str]
    attribute_names: frozenset[str]
    """String constants are included, since `getattr` may take them."""
    imported_names: frozenset[str]
    stored_names: frozenset[str]
    mutates_containers: bool
    has_dynamic_lookups: bool
    digest: str


@lru_cache(4096)
def summarize_code(code: CodeType) -> CodeSummary:
    instructions = [*_list_instructions(code)]

    def get_names(*opnames: str) -> frozenset[str]:
        arguments = (each.argval for each in instructions if each.opname in opnames)
        return frozenset(argument for argument in arguments if isinstance(argument, str))

    global_names = get_names("LOAD_GLOBAL", "LOAD_NAME")
    attribute_names = get_names("LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM", "LOAD_CONST")
    attribute_names |= {
        item
        for each in instructions
        if isinstance(each.argval, tuple | frozenset) and each.opname == "LOAD_CONST"
        for item in each.argval
        if isinstance(item, str)
    }
    return CodeSummary(
        global_names,
        attribute_names,
        get_names("IMPORT_NAME"),
        get_names("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF"),
        bool(attribute_names & _MUTATING_METHODS) or any(map(_is_mutation, instructions)),
        bool((global_names | attribute_names) & _DYNAMIC_LOOKUPS),
        make_key([_describe_instruction(each) for each in instructions]),
    )


def is_observer_hook(hook: object) -> bool:
    """Whether a forward hook returns None on every path, and assigns and modifies nothing."""
    function = getattr(hook, "__func__", hook)
    code = getattr(function, "__code__", None)
    # PyTorch's own hooks recompute a weight.
    if not isinstance(code, CodeType) or str(function.__module__).startswith("torch."):
        return False
    summary, instructions = summarize_code(code), [*dis.get_instructions(code)]
    mutating_names = (name for name in code.co_names if name.endswith("_") and name[0] != "_")
    if summary.stored_names or any(mutating_names) or any(map(_is_mutation, instructions)):
        return False
    return _returns_append_call(instructions) or all(
        _is_none_return(*pair) for pair in pairwise(instructions) if "RETURN" in pair[1].opname
    )


def _is_none_return(previous: dis.Instruction, instruction: dis.Instruction) -> bool:
    if instruction.opname == "RETURN_CONST":
        return instruction.argval is None
    # Python 3.15 has the second opcode for None.
    loads_none = (
        previous.opname in ("LOAD_CONST", "LOAD_COMMON_CONSTANT") and previous.argrepr == "None"
    )
    return loads_none and not instruction.is_jump_target


def _returns_append_call(instructions: list[dis.Instruction]) -> bool:
    """As in `lambda module, inputs, output: outputs.append(output)`."""
    body = [each for each in instructions if each.opname not in ("RESUME", "COPY_FREE_VARS")]
    return (
        [each.argval for each in body[1:2]] == ["append"]
        and [each.opname for each in body[-2:]] == ["CALL", "RETURN_VALUE"]
        and not any(each.is_jump_target for each in body)
    )


def _list_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_instructions(constant)


def _is_mutation(instruction: dis.Instruction) -> bool:
    is_augmented = instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")
    return is_augmented or instruction.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")


def _describe_instruction(instruction: dis.Instruction) -> str:
    """Without addresses or the order of a set, which differ between processes."""
    argument = instruction.argval
    if isinstance(argument, frozenset):
        argument = sorted(map(repr, argument))
    return f"{instruction.opname} {'' if isinstance(argument, CodeType) else argument!r}"
