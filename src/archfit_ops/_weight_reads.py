"""Finds the submodules whose weights a module's forward pass reads without calling them."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType

_METADATA = frozenset(
    {"dtype", "device", "shape", "size", "dim", "ndim", "requires_grad", "is_cuda"}
)


def _attribute_chains(code: CodeType, variable: str) -> Iterator[tuple[str, ...]]:
    """("a", "b") for each `variable.a.b`. Bytecode, since a notebook's classes have no source."""
    chain: list[str] | None = None
    for step in dis.get_instructions(code):
        if step.opname == "EXTENDED_ARG":
            continue
        if chain is not None and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(step.argval)
            continue
        if chain:
            yield tuple(chain)
        # Since Python 3.13 one instruction may load two names.
        loaded = step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval
        is_load = "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"
        chain = [] if is_load and loaded == variable else None
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _attribute_chains(constant, variable)


@functools.cache
def weights_read_by(kind: type) -> frozenset[str]:
    """The dotted paths of those submodules, from `forward` and the methods that it uses."""
    found, seen, pending = set(), set(), ["forward"]
    while pending:
        name = pending.pop()
        if name in seen:
            continue
        seen.add(name)
        methods = (vars(base)[name] for base in kind.__mro__ if name in vars(base))
        for method in filter(inspect.isfunction, methods):
            code = inspect.unwrap(method).__code__
            for chain in _attribute_chains(code, code.co_varnames[0]) if code.co_argcount else ():
                pending.append(chain[0])
                if "weight" in chain[1:]:
                    at = chain.index("weight", 1)
                    if _METADATA.isdisjoint(chain[at + 1 : at + 2]):
                        found.add(".".join(chain[:at]))
    return frozenset(found)
