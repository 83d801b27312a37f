"""Reads Python source to tell whether importing a module calls torch's just-in-time builder."""

import ast
import contextlib
import functools
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

JIT_FUNCTIONS = {
    f"torch.utils.cpp_extension.{name}" for name in ("load", "load_inline", "_jit_compile")
}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}


class ModuleCalls:
    """Lists the calls in one module's source: those made at import, and those in each function."""

    def __init__(self, path: str, text: bytes, environ: Mapping[str, str]) -> None:
        """`path` is relative to site-packages. Raises SyntaxError or ValueError for bad source."""
        self.name, self._environ = module_name(path), environ
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
        self._aliases = dict(_imports(tree, path.split("/")[:-1]))
        self._values: dict[str, Any] = {"__name__": self.name, "TYPE_CHECKING": False}
        self._class_name = ""  # the class whose methods are being read
        # The keys are the full names of the module's functions and of the names that it imports.
        self.calls_in: dict[str, set[str]] = {}
        self.calls_at_import = set(self._calls(tree.body))
        self.calls_in |= {f"{self.name}.{name}": {real} for name, real in self._aliases.items()}
        self.calls_anywhere = self.calls_at_import.union(
            *(calls for name, calls in self.calls_in.items() if not self._is_alias(name))
        )

    def _is_alias(self, name: str) -> bool:
        return name.removeprefix(f"{self.name}.") in self._aliases

    def _full_name(self, node: ast.AST) -> str:
        if isinstance(node, ast.Attribute):
            return f"{self._full_name(node.value)}.{node.attr}"
        if isinstance(node, ast.Call):  # a method of a new object
            return self._full_name(node.func)
        if not isinstance(node, ast.Name):
            return ""
        if node.id in ("self", "cls"):
            return self._class_name
        return self._aliases.get(node.id, f"{self.name}.{node.id}")

    def _value(self, node: ast.expr) -> Any:
        """Evaluates a simple condition on an environment variable or on `__name__`.

        Any other expression raises LookupError.
        """
        match node:
            case ast.Name(id=name):
                return self._values[name]
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return not self._value(operand)
            case ast.Compare(left=left, ops=[test], comparators=[right]):
                return _COMPARISONS[type(test)](self._value(left), ast.literal_eval(right))
            case ast.Call(func=ast.Attribute(value=text, attr="lower" | "upper" as method)):
                return getattr(str(self._value(text)), method)()
            case ast.Call(func=ast.Name(id="int" | "bool" as kind), args=[inner]):
                return {"int": int, "bool": bool}[kind](self._value(inner))
            case ast.Call(func=function, args=arguments):
                if self._full_name(function) in ("os.getenv", "os.environ.get"):
                    return self._environ.get(*map(ast.literal_eval, arguments))
        raise LookupError

    def _evaluate(self, node: ast.expr) -> list[Any]:
        """Returns a list that holds the expression's value, or an empty list if it is unknown."""
        with contextlib.suppress(LookupError, TypeError, ValueError):
            return [self._value(node)]
        return []

    def _calls(self, nodes: Iterable[ast.AST], scope: str = "") -> Iterator[str]:
        """Yields the full name of each function that running `nodes` would call.

        The calls inside the functions that they define are stored in `calls_in` instead.
        """
        for node in nodes:
            inner: Iterable[ast.AST] = ast.iter_child_nodes(node)
            if isinstance(node, _FUNCTIONS):
                name = f"{scope or self.name}.{node.name}".removesuffix(".__init__")
                self.calls_in.setdefault(name, set()).update(self._calls(node.body))
                continue
            if isinstance(node, ast.ClassDef):
                self._class_name = f"{self.name}.{node.name}"
                yield from self._calls(node.body, self._class_name)
                continue
            if isinstance(node, ast.Lambda):
                continue
            if isinstance(node, ast.Call):
                yield self._full_name(node.func)
            elif isinstance(node, ast.If) and (known := self._evaluate(node.test)):
                inner = node.body if known[0] else node.orelse
            elif isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
                known = self._evaluate(node.value)
                self._values.pop(target.id, None)
                self._values.update((target.id, value) for value in known)
            yield from self._calls(inner, scope)


def module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _imports(tree: ast.AST, package: list[str]) -> Iterator[tuple[str, str]]:
    """Yields each name that an import binds, with the full name of what it stands for."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
            yield from _imports(ast.Module(node.orelse, []), package)
        elif isinstance(node, ast.Import):
            for each in node.names:
                top = each.name.partition(".")[0]
                yield (each.asname, each.name) if each.asname else (top, top)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            origin = ".".join([*base, *filter(None, [node.module])])
            yield from ((each.asname or each.name, f"{origin}.{each.name}") for each in node.names)
        elif not isinstance(node, ast.expr):
            yield from _imports(node, package)


def modules_that_build(
    texts: Mapping[str, bytes], environ: Mapping[str, str]
) -> tuple[list[str], bool]:
    """Returns the modules that call torch's JIT at import, and whether any code calls it at all.

    `texts` maps each module's path to its source. Only those that may reach the JIT are parsed.
    """
    unread, modules, reaching_jit, new = (
        set(texts),
        list[ModuleCalls](),
        set[str](),
        set(JIT_FUNCTIONS),
    )

    @functools.cache
    def may_name(path: str, name: str) -> bool:
        """Returns whether the file could refer to this dotted name.

        It must contain each part of the name, except those that a relative import can omit.
        """
        owner, _, part = name.rpartition(".")
        if not name or path.startswith(name.replace(".", "/") + "/"):
            return True
        return may_name(path, owner) and part.encode() in texts[path]

    while new:
        reaching_jit |= new
        # Most files are ruled out by the first parts of a name, which many names share.
        starts = {".".join(name.split(".")[:3]) for name in new}
        near = [path for path in unread if any(may_name(path, start) for start in starts)]
        for path in (path for path in near if any(may_name(path, name) for name in new)):
            unread.remove(path)
            with contextlib.suppress(SyntaxError, ValueError, RecursionError):
                modules.append(ModuleCalls(path, texts[path], environ))
        functions = (pair for module in modules for pair in module.calls_in.items())
        new = {name for name, calls in functions if calls & reaching_jit} - reaching_jit
    at_import = sorted(module.name for module in modules if module.calls_at_import & reaching_jit)
    return at_import, any(module.calls_anywhere & JIT_FUNCTIONS for module in modules)
