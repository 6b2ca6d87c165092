"""A content hash of a user's function or object, which tells whether a stored result came from the same code."""

import copyreg
import dis
import sys
import sysconfig
from collections.abc import Collection, Iterator, Mapping
from functools import cache, cached_property
from hashlib import sha256
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

# These are hashed by name alone, so that a checkpoint outlives an upgrade. A caller may add their versions itself.
_OWN_STACK = frozenset({"flagprompt", "numpy", "peft", "torch", "transformers"}) | sys.stdlib_module_names
# What Python itself keeps in a class or a module, none of which decides a result.
_BOOKKEEPING = frozenset(
    """__annotate__ __annotate_func__ __annotations__ __annotations_cache__ __builtins__ __cached__
    __conditional_annotations__ __dataclass_fields__ __dataclass_params__ __dict__ __doc__ __file__ __firstlineno__
    __loader__ __module__ __orig_bases__ __parameters__ __path__ __slotnames__ __spec__ __type_params__
    __warningregistry__ __weakref__ _abc_impl""".split()  # noqa: SIM905
)
# The usual ways to read a file or the environment.
_READERS = frozenset(
    """open read_text read_bytes load loadtxt load_file load_dataset read_csv read_json read_parquet read_excel
    read_labelled load_task load_run read environ getenv""".split()  # noqa: SIM905
)


def identity(value: Any, *, by_shape: Collection[Any] = (), may_read: bool = True) -> str | None:
    """A hash of the value's code and of all that is bound to it, or None where that can't be known for certain.

    It covers bytecode, defaults, closures, the globals that the code names, attributes, and the elements of arrays and
    tensors, to any depth. It is the same in every process, and doesn't change with comments or line numbers. Installed
    libraries count by name and version.

    Args:
        value: Any function, class or object.
        by_shape: Tensors whose elements don't count, such as parameters that start at random.
        may_read: If false, code that reads a file or the environment as it runs gets None too.
    """
    try:
        return _Hasher({id(tensor) for tensor in by_shape}, may_read).digest(value)[:16]
    except Exception:  # an open file, a lock or a generator has no state to read, and says so in its own way
        return None


class _Hasher:
    """A Merkle hash of an object graph: an object's digest is the hash of its parts' digests."""

    def __init__(self, by_shape: set[int], may_read: bool) -> None:
        self._by_shape, self._may_read = by_shape, may_read
        self._open: list[int] = []  # the ids of the objects being hashed, to notice cycles
        # Each digest is kept with its object, so that the id isn't reused.
        self._done: dict[int, tuple[Any, str]] = {}

    def digest(self, value: Any) -> str:
        if value is None or value is Ellipsis or type(value) in (bool, int, float, complex, str):
            return sha256(ascii(value).encode()).hexdigest()
        if id(value) in self._open:
            return f"cycle of {len(self._open) - self._open.index(id(value))}"
        if id(value) not in self._done:
            self._open.append(id(value))
            content = value if type(value) is bytes else " ".join(map(self.digest, self._parts(value))).encode()
            self._done[self._open.pop()] = value, sha256(content).hexdigest()
        return self._done[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        kind, torch = type(value), sys.modules.get("torch")
        if kind in (list, tuple):
            return [kind.__name__, *value]
        if kind is dict:
            return ["dict", *(each for pair in value.items() for each in pair)]
        if kind in (set, frozenset):
            return ["set", *sorted(map(self.digest, value))]
        if torch is not None and isinstance(value, torch.Tensor):
            parts = ["tensor", str(value.dtype), list(value.shape), value.requires_grad]
            if id(value) in self._by_shape:
                return parts
            return [*parts, sha256(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()).digest()]
        if isinstance(value, ModuleType):
            return [_library(value.__name__) or _members(vars(value))]
        if isinstance(value, type):
            return [value.__qualname__, _library(value.__module__) or [value.__bases__, _members(vars(value))]]
        if isinstance(value, FunctionType):
            return _function_parts(value)
        if isinstance(value, CodeType):
            # What a constructor reads is in the object's state.
            if not (self._may_read or value.co_name == "__init__" or _READERS.isdisjoint(value.co_names)):
                raise LookupError("what the code reads as it runs can't be known beforehand")
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable]
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, cached_property):
            return [value.func]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        return _object_parts(value)


def _function_parts(function: FunctionType) -> list[Any]:
    bound = [function.__defaults__, function.__kwdefaults__, getattr(function, "__wrapped__", None)]
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    if library := _library(function.__globals__.get("__name__", "")):
        # A library's closure holds the user's own values, as a decorator's does.
        return [library, function.__qualname__, *([bound, closure] if closure else [])]
    return [function.__code__, bound, closure, vars(function), list(_named(function.__code__, function.__globals__))]


def _named(code: CodeType, scope: Mapping[str, Any]) -> Iterator[Any]:
    """The globals that the code loads, and the modules that it imports."""
    instructions = list(dis.get_instructions(code))
    for position, instruction in enumerate(instructions):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield scope.get(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            level = instructions[position - 2].argval
            name = resolve_name("." * level + instruction.argval, scope.get("__package__"))
            yield name if name.partition(".")[0] in _OWN_STACK else import_module(name)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _named(constant, scope)


def _object_parts(value: Any) -> list[Any]:
    """Its class and its state, as pickle would store them."""
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # a compiled function, or a cached one
        return [getattr(value, "__module__", None), reduced, getattr(value, "__wrapped__", None)]
    return [type(value), *reduced[:3], *(list(items or ()) for items in reduced[3:5])]


def _members(namespace: Mapping[str, Any]) -> dict[str, Any]:
    return {name: namespace[name] for name in sorted(namespace.keys() - _BOOKKEEPING)}


@cache
def _library(module: str) -> str | None:
    """The name and version of an installed module, or None for one of the user's own."""
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(module), "__file__", None)
    is_installed = file is not None and not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    if package == "flagprompt" or (
        # A file of the user's may have the name of a standard module.
        package in _OWN_STACK and (file is None or is_installed or file.startswith(sysconfig.get_path("stdlib")))
    ):
        return module
    if file is None or not is_installed:
        return None
    version = getattr(sys.modules.get(package), "__version__", "")
    return f"{module} {version} {sha256(Path(file).read_bytes()).hexdigest()}"
