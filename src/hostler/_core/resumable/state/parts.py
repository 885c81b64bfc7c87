"""What each kind of object consists of.

An object of a class that is written in Python is its attributes and its items, whatever its own way of pickling leaves
out. A *handle* is an object whose state does not bear on the training, such as a logger or a lock: the one that the
new process has made stands in for it. Anything else must be one that Python can pickle, or it cannot be saved.
"""

from __future__ import annotations

import collections
import csv
import enum
import functools
import gc
import io
import itertools
import marshal
import re
import struct
import sys
import types
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from hostler._core.frameworks.patches import torch as patches
from hostler._core.resumable.state import caches, generators, memory, pickled, sets, streams
from hostler._core.resumable.state.nodes import MAPPINGS, Parts, UnsavableError

BASES: dict[str, Any] = {
    each.__name__: each
    for each in (
        *(collections.defaultdict, collections.OrderedDict, collections.deque, types.SimpleNamespace),
        *(dict, list, tuple, set, frozenset, object),
    )
}
_CONSTANT = re.compile(
    r"builtins\.(NoneType|bool|int|float|complex|range|ellipsis|NotImplementedType)|re\.Pattern|uuid\.UUID"
    r"|datetime\.\w+|decimal\.Decimal|fractions\.Fraction|pathlib\.(_local\.)?\w*Path|time\.struct_time"
    r"|torch\.(dtype|device|Size|layout)|numpy\.(dtypes\.\w+|dtype.*|(bool|u?int|float|complex|str|bytes)[\d_]*)"
)
_HANDLES = re.compile(
    r"(hostler|logging|loguru|structlog|absl|rich|colorama|typing|wandb|mlflow|neptune|comet_ml|clearml|aim|visdom"
    r"|tensorboardX?|torch\.utils\.tensorboard|tokenizers|sentencepiece|tiktoken|regex|re|pyarrow|lmdb|psutil|pygame"
    r"|numba|pynvml|torch\.(_dynamo|_inductor|_functorch|_ops|profiler|autograd\.profiler|cuda\.streams))\..*"
    r"|_thread\.(lock|RLock)|threading\.Condition|argparse\.(ArgumentParser|_\w+)"
    r"|datasets\.table\.\w+|weakref\.finalize|ctypes\.(\w+DLL|LibraryLoader)"
    r"|torch\.(distributed\.(distributed_c10d|device_mesh)|_C\._distributed_c10d)\.\w+|torch\.(memory_format|[fi]info)"
    r"|builtins\.(property|classmethod|staticmethod|traceback|frame|code|mappingproxy|\w+_descriptor)"
    r"|functools\.cached_property|_abc\.\w+|numpy\.(ufunc|[fi]info)|random\.SystemRandom"
    r"|types\.(UnionType|GenericAlias)|dataclasses\.\w+|_contextvars\.\w+|multiprocessing\.context\.\w*Context"
)
# Their state is in another thread or process, in native code or in a file.
_UNSAVABLE = re.compile(
    r"threading\.(Thread|Timer)|subprocess\.Popen|socket\.socket|(multiprocessing|concurrent\.futures|ray|h5py)\..*"
)
_LOG_FILES = re.compile(r"logging\.(handlers\.)?(\w*FileHandler|StreamHandler|Formatter|\w+Style)")
_PICKLED = re.compile(r"(pandas|PIL|matplotlib|scipy\.sparse)\..*")
_PROCESS_WIDE = (
    *("sys.stdout", "sys.stderr", "sys.stdin", "sys.__stdout__", "sys.__stderr__", "sys.modules", "sys.path"),
    *("sys.argv", "os.environ", "random._inst", "numpy.random.mtrand._rand", "torch.default_generator"),
    *("matplotlib.rcParams", "dataclasses.MISSING"),
)
_NATIVE_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

users_modules: Callable[[], dict[str, Any]] = dict  # Their globals, by their names.
_data_of_set_up: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
describers: dict[str, Callable[[Any], Parts]] = {}  # For further classes, by their full names.


def full_name(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


@functools.cache
def _is_constant(kind: Any) -> bool:
    return bool(_CONSTANT.fullmatch(full_name(kind)))


def is_constant(value: Any) -> bool:
    """Tell whether the value cannot change, and is small. It is then no node, and is saved as it is."""
    kind: Any = type(value)
    return len(value) < memory.LARGE_BYTES if kind is str or kind is bytes else _is_constant(kind)


def look_up(module: str, name: str) -> Any:
    found = sys.modules.get(module)
    for part in filter(None, name.split(".")):
        found = vars(found).get(part) if isinstance(found, types.ModuleType) else getattr(found, part, None)
    return found


class Describer:
    def __init__(self, is_set_up: bool = False) -> None:
        self.modules, self.is_set_up = users_modules(), is_set_up
        self.walked: set[int] = set()  # Long containers that have turned out not to pickle.
        self._named: dict[int, tuple[str, str]] = {}
        for module, _, name in (each.rpartition(".") for each in _PROCESS_WIDE):
            self._named.setdefault(id(look_up(module, name)), (module, name))
        self._named |= {id(space): (name, "__dict__") for name, space in self.modules.items()}

    def globals_of(self, module: str) -> Any:
        return self.modules.get(module) or getattr(sys.modules.get(module), "__dict__", None)

    def parts_of(self, value: Any) -> Parts:
        """Raise `UnsavableError` for an object that has state which cannot be read."""
        kind: Any = type(value)
        if name := self._named.get(id(value)):
            return Parts("named", name)
        try:
            return _describer_of(kind)(self, value)
        except UnsavableError:
            raise
        except Exception as error:  # A library's own way to pickle may raise anything.
            raise UnsavableError(f"a {full_name(type(value)).removeprefix('builtins.')}") from error

    def of_object(self, value: Any) -> Parts:
        kind: Any = type(value)
        base, labels = _layout_of(kind)
        is_container = base not in (object, types.SimpleNamespace)
        is_long = is_container and base.__len__(value) >= pickled.LONG and id(value) not in self.walked
        if is_long and kind.__module__ in ("builtins", "collections") and pickled.is_plain(value):
            factory = getattr(value, "default_factory", None)
            data = sets.layout_of(value) or getattr(value, "maxlen", None)
            return Parts("pickled", kind.__name__, [factory], ["__factory"], data)
        found = {"__class__": kind} if kind is not base else {}
        for label in labels:
            with suppress(AttributeError):  # A slot may be empty.
                found[label] = object.__getattribute__(value, label)
        items: Any = ()
        if base.__name__ in MAPPINGS:
            items = [each for pair in list(base.items(value)) for each in pair]
        elif is_container:
            items = list(base.__iter__(value))
        facts = (kind.__qualname__, value.maxlen if base is collections.deque else None)
        return Parts(base.__name__, facts, [*found.values(), *items], tuple(found), sets.layout_of(value))

    def of_class(self, kind: Any) -> Parts:
        name = (kind.__module__, kind.__qualname__)
        if kind.__module__ not in self.modules or isinstance(kind, enum.EnumMeta):
            return Parts("named", name) if look_up(*name) is kind else Parts("class", name)
        own = {key: each for key, each in vars(kind).items() if not key.startswith("__") or callable(each)}
        own = {key: each.__func__ if type(each) in (staticmethod, classmethod) else each for key, each in own.items()}
        own = {key: each.fget if type(each) is property else each for key, each in own.items()}
        own = {key: each for key, each in own.items() if not hasattr(type(each), "__set__") and key != "_abc_impl"}
        return Parts("class", name, [kind.__bases__, *own.values()], ["__bases__", *own])

    def of_function(self, function: Any) -> Parts:
        space, code = function.__globals__, function.__code__
        module = self._named[id(space)][0] if id(space) in self._named else space.get("__name__", "")
        name = (function.__module__, function.__qualname__)
        if module not in self.modules and name[0] not in self.modules and look_up(*name) is function:
            return Parts("named", name)
        if _HANDLES.fullmatch(f"{module}.f") or self.globals_of(module) is not space:
            return _handle("function", wrapped=getattr(function, "__wrapped__", None))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        own = {label: getattr(function, label) or None for label in ("__defaults__", "__kwdefaults__", "__dict__")}
        facts = (module, function.__qualname__, code.co_freevars)
        return Parts("function", facts, [*own.values(), *cells.values()], [*own, *cells], marshal.dumps(code))

    def of_cache(self, cached: Any) -> Parts:
        function = getattr(cached, "__wrapped__", None)
        if type(function) is not types.FunctionType or id(function.__globals__) not in self._named:
            return _named_or_handle(cached, getattr(cached, "__qualname__", ""))
        return _handle("lru_cache", wrapped=function, entries=caches.entries_of(cached))

    def of_data_set(self, data: Any) -> Parts:
        """Hugging Face's cannot change. The set-up makes its own again, and one that the loop has made is pickled."""
        if self.is_set_up:
            _data_of_set_up[id(data)] = data
        return Parts("handle" if id(data) in _data_of_set_up else "pickled", "Dataset")

    def of_builtin(self, function: Any) -> Parts:
        owner = getattr(function, "__self__", None)
        if owner is None or isinstance(owner, types.ModuleType):
            name = (str(function.__module__), function.__name__)
            return Parts("named", name) if look_up(*name) is function else _by_reduce(function)
        return Parts("call", "method", [getattr, owner, function.__name__], ["__call", "__self", "__name"])


def _handle(name: str, **children: Any) -> Parts:
    return Parts("handle", name, list(children.values()), [f"__{each}" for each in children])


def _named_or_handle(value: Any, name: str) -> Parts:
    module = getattr(value, "__module__", "numpy") if name else ""
    return Parts("named", (module, name)) if look_up(module, name) is value else Parts("handle", full_name(type(value)))


def _call(function: Any, *arguments: Any) -> Parts:
    return Parts("call", getattr(function, "__name__", None), [function, *arguments])


@functools.cache
def _layout_of(kind: Any) -> tuple[Any, list[str]]:
    """Return the built-in class under one that is written in Python, or else None, and its attributes' names."""
    base, labels = None, ["__dict__"] if kind.__dictoffset__ and kind is not collections.OrderedDict else []
    for each in kind.__mro__:
        if BASES.get(each.__name__) is each:
            base = base or each
            labels += ["default_factory"] if each is collections.defaultdict else []
            continue
        slots = [name for name, value in vars(each).items() if isinstance(value, types.MemberDescriptorType)]
        is_native = not each.__flags__ & _HEAP_TYPE or bool(each.__flags__ & _IMMUTABLE_TYPE)
        is_native |= any(isinstance(own, _NATIVE_METHODS) and own.__objclass__ is each for own in vars(each).values())
        # Besides its slots, a class that is written in Python adds at most a dictionary and a list of weak references.
        is_native |= each.__basicsize__ > each.__base__.__basicsize__ + (len(slots) + 2) * struct.calcsize("P")
        if is_native and each.__module__ != "typing":
            return None, []
        labels += slots
    return base, labels


def _by_reduce(value: Any) -> Parts:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python 3.12 deprecates it for itertools.
        # The older protocols pass over what a native class holds without saying so.
        reduced: Any = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return _named_or_handle(value, reduced)
    function, arguments, *others = reduced
    state, items, pairs = [*others, None, None, None][:3]
    children = [function, state, items and list(items), pairs and list(pairs), *arguments]
    return Parts("reduced", type(value).__qualname__, children, ["__call", "__state", "__items", "__pairs"])


def _of_cell(cell: Any) -> Parts:
    try:
        return Parts("cell", None, [cell.cell_contents], ["__contents"])
    except ValueError:
        return Parts("cell")


def _of_csv(value: Any) -> Parts:
    names = ("delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting", "skipinitialspace")
    dialect = {name: getattr(value.dialect, name) for name in names}
    held = gc.get_referents(value)
    if hasattr(value, "writerow"):
        return _call(
            functools.partial(csv.writer, **dialect),
            next(each.__self__ for each in held if type(each) is not type and callable(each)),
        )
    return _call(
        functools.partial(csv.reader, **dialect), next(each for each in held if hasattr(type(each), "__next__"))
    )


def _of_logger(logger: Any) -> Parts:
    return _call(sys.modules["logging"].getLogger, None if logger.parent is None else logger.name)


def _of_h5py(value: Any) -> Parts:
    if not value or value.file.mode == "r":
        return Parts("handle", type(value).__name__)
    raise UnsavableError("an HDF5 file that is open for writing")


def _of_wrapper(model: Any) -> Parts:
    """`DistributedDataParallel` holds the weights in native code."""
    if model._join_config.enable:
        raise UnsavableError("a model whose ranks have uneven inputs")
    flags = {name: getattr(model, name) for name in ("require_backward_grad_sync", "require_forward_param_sync")}
    parts = _handle("DDP", weights=list(model.parameters()), module=model.module, hooks=model._comm_hooks)
    return parts._replace(data={**flags, "training": model.training, "order": patches.bucket_order(model)})


def _of_script(module: Any) -> Parts:
    parts = _handle("ScriptModule", weights=[*module.parameters(), *module.buffers()], parts=list(module.children()))
    return parts._replace(data={"training": module.training} if hasattr(module, "training") else None)


def _unsavable(value: Any) -> Parts:
    raise UnsavableError(f"a {full_name(type(value))}")


_BY_NAME: dict[str, Callable[[Any], Parts]] = {
    "builtins.module": lambda module: Parts(
        "named" if sys.modules.get(module.__name__) is module else "handle", (module.__name__, "")
    ),
    "builtins.cell": _of_cell,
    "builtins.generator": generators.parts_of,
    "builtins.method": lambda method: _call(bound, method.__func__, method.__self__),
    "builtins.str": lambda text: Parts("pickled", "str") if type(text) is str else _by_reduce(text),
    "builtins.bytes": lambda data: Parts("pickled", "bytes") if type(data) is bytes else _by_reduce(data),
    **{
        f"builtins.dict_{view}": lambda value, view=view: _call(getattr(dict, view), gc.get_referents(value)[-1])
        for view in ("keys", "values", "items")
    },
    "builtins.method_descriptor": lambda method: _call(getattr, method.__objclass__, method.__name__),
    "hostler._core.resumable.output.Write": lambda write: _call(getattr, write.stream, "write"),
    "_thread._local": lambda own: _call(thread_local, type(own), *itertools.chain(*vars(own).items())),
    "weakref.WeakKeyDictionary": lambda own: _call(weak_mapping, type(own), *itertools.chain(*own.items())),
    "weakref.WeakValueDictionary": lambda own: _call(weak_mapping, type(own), *itertools.chain(*own.items())),
    "_weakrefset.WeakSet": lambda own: _call(weak_set, *own),
    "weakref.WeakSet": lambda own: _call(weak_set, *own),
    "tokenizers.Tokenizer": lambda each: Parts("handle", f"a tokenizer of {each.get_vocab_size()} tokens"),
    "enum.Enum": lambda member: _call(type(member), member.value),
    "_csv.writer": _of_csv,
    "_csv.reader": _of_csv,
    "logging.Logger": _of_logger,
    "weakref.ReferenceType": lambda reference: _call(weak, reference()),
    "weakref.ProxyType": lambda proxy: _call(weakref.proxy, proxy.__repr__.__self__),
    "h5py._hl.base.HLObject": _of_h5py,
    "numpy.ndarray": memory.array_parts,
    "torch.Tensor": memory.tensor_parts,
    "torch._C.Generator": lambda each: _call(torch_generator, each.device, bytes(each.get_state().tolist())),
    "torch.jit._script.ScriptModule": _of_script,
    "torch.jit.ScriptFunction": lambda _: Parts("handle", "ScriptFunction"),
    "torch.jit.torch.jit.ScriptFunction": lambda _: Parts("handle", "ScriptFunction"),
    "torch._dynamo.eval_frame.OptimizedModule": lambda model: _handle("compiled", module=model._orig_mod),
    "torch.nn.parallel.distributed.DistributedDataParallel": _of_wrapper,
    "torch.distributed.fsdp._fully_shard._fully_shard.FSDPModule": _unsavable,
    "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel": _unsavable,
    "torch.utils.tensorboard.writer.SummaryWriter": lambda _: Parts("handle", "SummaryWriter"),
    "tensorboardX.writer.SummaryWriter": lambda _: Parts("handle", "SummaryWriter"),
}


@functools.cache
def _describer_of(kind: Any) -> Callable[[Describer, Any], Parts]:
    names = [full_name(each) for each in kind.__mro__]
    if issubclass(kind, type):
        return Describer.of_class
    if kind is types.FunctionType:
        return Describer.of_function
    if names[0] == "functools._lru_cache_wrapper":
        return Describer.of_cache
    if "datasets.arrow_dataset.Dataset" in names:
        return Describer.of_data_set
    if issubclass(kind, types.BuiltinFunctionType | types.MethodWrapperType):
        return Describer.of_builtin
    own = next(filter(None, (describers.get(name) or _BY_NAME.get(name) for name in names)), None)
    if own is None and kind in (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO):
        own = streams.parts_of
    elif own is None and _HANDLES.fullmatch(names[0]) and not _LOG_FILES.fullmatch(names[0]):
        return lambda _, value: _named_or_handle(value, value.__name__ if names[0] == "numpy.ufunc" else "")
    elif own is None and any(map(_UNSAVABLE.fullmatch, names)):
        own = _unsavable
    elif own is None and _PICKLED.fullmatch(names[0]):
        return lambda _, value: Parts("pickled", kind.__name__)
    elif own is None and _layout_of(cast("Any", kind))[0] is not None:
        return Describer.of_object
    return lambda _, value: (own or _by_reduce)(value)


# Checkpoints name the functions below.


def bound(function: Any, owner: Any) -> Any:
    return types.MethodType(function, owner)


def weak(value: Any) -> Any:
    return weakref.ref(set() if value is None else value)  # A reference to a new set is dead at once.


def weak_mapping(kind: Any, *items: Any) -> Any:
    return kind(zip(items[::2], items[1::2], strict=True))


def weak_set(*items: Any) -> Any:
    return weakref.WeakSet(items)


def thread_local(kind: Any, *items: Any) -> Any:
    vars(value := kind.__new__(kind)).update(zip(items[::2], items[1::2], strict=True))
    return value


def torch_generator(device: Any, state: bytes) -> Any:
    torch = sys.modules["torch"]
    return torch.Generator(device).set_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"))
