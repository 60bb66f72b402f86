"""Everything that determines a model's behavior: its parameters, its code and the files it reads.

`ModelFingerprint` covers parameters and code before a fit. `record_dependencies` lists the files
that a fit reads, so that a stored fit is reused only while they are unchanged.
"""

import dis
import hashlib
import inspect
import os
import re
import sys
import sysconfig
import threading
import time
import uuid
from annotationlib import Format, get_annotations
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, lru_cache
from importlib.util import find_spec, source_from_cache
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from eegdrive_bids.core.cache import get_file_signatures
from eegdrive_bids.core.files import hash_file, hash_json

#: The state of each input by ``"file:PATH"`` or ``"listing:PATH"``, and possibly `UNTRACKED`.
type Dependencies = dict[str, str]
#: The key of an input whose state is unknown. Its value is the audit event.
UNTRACKED = "untracked"
#: The name of a plug-in file's module is this prefix and the file's stem.
PLUGIN_MODULE_PREFIX = "eegdrive_plugin_"
#: The file that identifies a results directory, relative to that directory.
RESULTS_LOCK_FILE = "fits/.eegdrive.lock"

_IGNORED_ATTRIBUTES = {"__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl"}
#: These packages read no data file unless a parameter names it.
_LIBRARIES = {"eegdrive_bids", "numpy", "scipy", "pandas", "sklearn", "joblib", "pyriemann", "mne"}
_LIBRARIES |= {"torch", "braindecode", *sys.stdlib_module_names} - {"__main__"}
_PATH_EVENTS = {"open": "file", "sqlite3.connect": "file", "ctypes.dlopen": "file"}
_PATH_EVENTS |= {"os.listdir": "listing", "os.scandir": "listing"}
_UNTRACKED_EVENTS = {"subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn", "os.fork"}
_UNTRACKED_EVENTS |= {"_posixsubprocess.fork_exec", "_winapi.CreateProcess"}
_UNTRACKED_EVENTS |= {"socket.connect", "socket.sendto"}
#: Modules that read files or start processes only to inspect the machine or format a warning.
_IGNORED_MODULES = re.compile(
    r"(threadpoolctl|platform|linecache|ctypes\.util|importlib\.metadata|.*loky\.backend\.context)"
    r"(\..+)?"
)
_VIRTUAL_PATHS = ("/proc/", "/sys/", "/dev/null", "/dev/urandom")
_MAX_DIRECTORY_ENTRIES = 10_000
_TIMESTAMP_RESOLUTION_SECONDS = 2

_recorders: list[_FileRecorder] = []
_dependencies_by_scope: dict[str, Dependencies] = {}
_thread_state = threading.local()


def get_plugin_packages(names: Iterable[str]) -> set[str]:
    """Return the top-level packages of dotted ``names``, except the known libraries."""
    return {name.partition(".")[0] for name in names} - _LIBRARIES


@cache
def is_installed(file: str) -> bool:
    """Return whether a file belongs to Python, a library or this package, and not to the user."""
    path = Path(file)
    roots = {Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]}
    return bool({"site-packages", "dist-packages"} & set(path.parts) or roots & set(path.parents))


class ModelFingerprint:
    """A traversal of an object and of all the user code that it references.

    User code is read from memory, so scripts, notebooks and modules are treated alike. Installed
    code is represented by its version and file.

    Attributes
    ----------
    digest
        Changes whenever a parameter or any of that code changes.
    names
        The qualified name of every class and function that was visited.
    strings
        Every string constant and value that was visited, without identifiers and dict keys.
    packages
        The top-level packages of ``names``, except the known libraries.
    """

    def __init__(self, root: object) -> None:
        self.names: set[str] = set()
        self.strings: set[str] = set()
        self._root = root
        self._user_modules: set[ModuleType] = set()
        self._user_functions: list[FunctionType] = []
        visited: dict[int, tuple[int, object]] = {}
        digest, stack = hashlib.sha256(), [root]
        while stack:
            node = stack.pop()
            if isinstance(node, str | bytes | int | float | complex | None):
                digest.update(repr(node).encode() + b",")
                if isinstance(node, str):
                    self.strings.add(node)
            elif id(node) in visited:
                digest.update(b"@%d" % visited[id(node)][0])
            else:
                if not isinstance(node, tuple):
                    visited[id(node)] = len(visited), node  # The reference prevents reuse of id.
                children = self._list_children(node)
                digest.update(f"{type(node).__name__}({len(children)})".encode())
                stack.extend(children)
        self.digest = digest.hexdigest()
        self.packages = sorted(get_plugin_packages(self.names))

    @property
    def module_files(self) -> list[str]:
        """The files of the user's modules, including a script that defines part of the object."""
        modules = set(self._user_modules)
        if "__main__" in self.packages:
            modules.add(sys.modules["__main__"])
        return sorted(file for module in modules if (file := getattr(module, "__file__", None)))

    def list_scopes(self) -> list[str]:
        """Identify the code that may cache a file in memory, for `record_dependencies`."""
        states = read_states(f"file:{file}" for file in self.module_files)
        # The name of a plug-in file's module is not unique, and `states` already has its path.
        packages = [name for name in self.packages if not name.startswith(PLUGIN_MODULE_PREFIX)]
        return [*map(hash_json, states.items()), *packages]

    def pickle_with_source(self) -> bytes:
        """Pickle the object together with the user code, for workers that lack its files."""
        registered = cloudpickle.list_registry_pickle_by_value()
        with ExitStack() as stack:
            for module in self._user_modules:
                if module.__name__ not in registered:
                    cloudpickle.register_pickle_by_value(module)
                    stack.callback(cloudpickle.unregister_pickle_by_value, module)
            for function in self._user_functions:
                if function.__annotate__:  # cloudpickle would evaluate possibly undefined names.
                    stack.callback(setattr, function, "__annotate__", function.__annotate__)
                    function.__annotations__ = get_annotations(function, format=Format.STRING)
            return cloudpickle.dumps(self._root)

    def _list_children(self, node: Any) -> list[Any]:
        if type(node) in (list, tuple):
            return list(node)
        if type(node) in (dict, MappingProxyType):
            return [(k.encode() if type(k) is str else k, v) for k, v in node.items()]
        if isinstance(node, set | frozenset):
            return sorted(node, key=repr)
        if isinstance(node, ModuleType):
            if not self._register_user_module(node.__name__):
                return [_describe_installed_module(node.__name__)]
            return [{k: v for k, v in vars(node).items() if not k.startswith("__")}]
        if not isinstance(node, type | FunctionType):
            return _list_data_children(node)
        self.names.add(name := f"{node.__module__}.{node.__name__}")
        if isinstance(node, FunctionType):
            return [name, *self._list_function_children(node)]
        if not self._register_user_module(node.__module__):
            return [name, _describe_installed_module(node.__module__)]
        attributes = {k: v for k, v in vars(node).items() if k not in _IGNORED_ATTRIBUTES}
        return [name, node.__bases__, attributes | {"__module__": None}]

    def _list_function_children(self, function: FunctionType) -> list[Any]:
        module_name = function.__globals__.get("__name__", "")
        if not self._register_user_module(module_name):
            return [_describe_installed_module(module_name), getattr(function, "__wrapped__", None)]
        self._user_functions.append(function)
        instructions = list(_iterate_instructions(function.__code__))
        loaded = {op.argval for op in instructions if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        imported = [op.argval or module_name for op in instructions if op.opname == "IMPORT_NAME"]
        return [
            function.__code__,
            function.__defaults__,
            function.__kwdefaults__,
            [cell.cell_contents for cell in function.__closure__ or ()],
            [function.__globals__.get(name) for name in sorted(loaded)],
            [_hash_user_package(name.partition(".")[0]) for name in imported],
        ]

    def _register_user_module(self, name: str) -> bool:
        """Return whether a module is user code, and if so, add it to those pickled by value."""
        module = sys.modules.get(name)
        if module is None or name == "__main__":
            return True
        file = getattr(module, "__file__", None)
        if not file or is_installed(file):
            return False
        self._user_modules.add(module)
        return True


def _list_data_children(node: Any) -> list[Any]:
    if isinstance(node, CodeType):
        return [node.co_code, node.co_consts, repr((node.co_names, node.co_varnames)).encode()]
    if isinstance(node, property):
        return [node.fget, node.fset]
    if isinstance(node, staticmethod | classmethod):
        return [node.__func__]
    if "torch" in sys.modules and isinstance(node, sys.modules["torch"].Tensor):
        return [node.detach().cpu().double().numpy(), node.requires_grad]
    if isinstance(node, np.ndarray) and not node.dtype.hasobject:
        return [node.dtype.str, node.shape, hashlib.sha256(node.tobytes()).hexdigest()]
    try:
        reduced = node.__reduce_ex__(4)
    except TypeError:  # For example a lock or an open file, which holds no parameter.
        return [type(node), getattr(node, "__name__", None), getattr(node, "__dict__", None)]
    if isinstance(reduced, str):
        return [reduced, getattr(node, "__wrapped__", None)]
    return [list(value) if isinstance(value, Iterator) else value for value in reduced]


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)


def _hash_user_package(package: str) -> list[str]:
    """Hash the user's files behind an import statement inside a function."""
    spec = None if package == "__main__" else find_spec(package)
    if spec is None or not spec.has_location or is_installed(str(spec.origin)):
        return []
    origin = Path(str(spec.origin))
    files = origin.parent.rglob("*.py") if spec.submodule_search_locations else [origin]
    return [hash_file(file) for file in sorted(files)]


@cache
def _describe_installed_module(name: str) -> str:
    version = getattr(sys.modules.get(name.partition(".")[0]), "__version__", "")
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return f"{name} {version} {hash_file(file) if file.endswith('.py') else ''}"


@contextmanager
def record_dependencies(
    scopes: Collection[str], packages: Collection[str]
) -> Iterator[Dependencies]:
    """Yield a dict that holds, after the block, the inputs that were read in any thread.

    Parameters
    ----------
    scopes
        Identifiers of the plug-in's code. Previous reads of this process in any of these scopes
        are included, because that code may have cached their content. If there is no scope,
        nothing is recorded.
    packages
        The installed top-level packages that count as the plug-in's code.
    """
    dependencies: Dependencies = {}
    if not scopes:
        yield dependencies
        return
    _install_audit_hook()
    _recorders.append(recorder := _FileRecorder(packages))
    try:
        yield dependencies
    finally:
        _recorders.remove(recorder)
        for scope in scopes:
            _dependencies_by_scope.setdefault(scope, {}).update(recorder.dependencies)
            dependencies.update(_dependencies_by_scope[scope])


def read_states(keys: Iterable[str]) -> Dependencies:
    """Return the current state of each key of `Dependencies`."""
    return {key: _read_state(key) for key in keys}


def hash_named_paths(strings: Collection[str], directories: Collection[str]) -> str:
    """Hash the files and directories that ``strings`` name: native code raises no audit event.

    A string is tried as a path and as an environment variable that holds one, relative to the
    working directory and to each of ``directories``.
    """
    names = {name for name in strings if name.isprintable() and any(map(str.isalnum, name))}
    names |= {os.environ[name] for name in names if os.environ.get(name)}
    states = set()
    for name in names:
        for directory in (".", *directories):
            with suppress(OSError, RuntimeError):  # The name is too long, or ~user is unknown.
                path = Path(directory, Path(name).expanduser())
                if path.is_file():
                    states.add((name, _read_state(f"file:{path}")))
                elif path.is_dir():
                    states.add((name, _hash_directory(path)))
    return hash_json(sorted(states))


class _FileRecorder:
    """Collects the state of each file and directory at the time of its first read."""

    def __init__(self, packages: Collection[str]) -> None:
        self.dependencies: Dependencies = {}
        self._packages = packages
        self._created_paths: set[str] = set()
        self._other_threads = set(threading.enumerate()) - {threading.current_thread()}

    def handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        caller = self._classify_caller(inspect.currentframe())
        if event in _UNTRACKED_EVENTS:
            if caller == "plugin":
                self.dependencies[UNTRACKED] = event
            return
        # A file descriptor had its own `open` event, with the path.
        if caller == "ignored" or isinstance(arguments[0], int):
            return
        path = os.fsdecode(arguments[0] or ".")
        if caller == "import":
            if event != "open" or is_installed(path) or not path.endswith((".py", ".pyc")):
                return
            path = source_from_cache(path) if "__pycache__" in path else path
        absolute = str(Path(path).absolute())
        flags = arguments[2] if event == "open" else 0
        if flags & (os.O_TRUNC | os.O_EXCL):
            self._created_paths.add(absolute)
        if flags & os.O_WRONLY or absolute in self._created_paths:
            return
        for variant in {path, absolute}:  # The next run may have another working directory.
            key = f"{_PATH_EVENTS[event]}:{variant}"
            if key not in self.dependencies and not absolute.startswith(_VIRTUAL_PATHS):
                self.dependencies[key] = _read_state(key)

    def _classify_caller(self, frame: FrameType | None) -> str:
        """Return ``plugin``, ``import`` (of a module, or by a library's top level), ``ignored``."""
        while frame is not None:
            module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
            if file.startswith("<frozen importlib"):
                return "import"
            if _IGNORED_MODULES.fullmatch(module):
                return "ignored"
            is_user_code = not file.startswith("<") and not is_installed(file)
            if is_user_code or module.partition(".")[0] in self._packages:
                return "plugin"
            frame = frame.f_back
        return "ignored" if threading.current_thread() in self._other_threads else "plugin"


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_handle_audit_event)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    is_relevant = _recorders and (event in _PATH_EVENTS or event in _UNTRACKED_EVENTS)
    if not is_relevant or getattr(_thread_state, "is_in_hook", False):
        return
    _thread_state.is_in_hook = True
    try:
        for recorder in list(_recorders):
            try:
                recorder.handle_event(event, arguments)
            except OSError, ValueError, TypeError:  # It would abort the plug-in's call.
                recorder.dependencies[UNTRACKED] = event
    finally:
        _thread_state.is_in_hook = False


def _read_state(key: str) -> str:
    access_type, _, name = key.partition(":")
    path = Path(name).absolute()
    try:
        if access_type == "listing":
            return hash_json(sorted(entry.name for entry in path.iterdir()))
        age_seconds = time.time() - path.stat().st_ctime
        if not path.is_file():  # Hashing would consume a pipe's content.
            return "directory" if path.is_dir() else uuid.uuid4().hex
        if age_seconds < _TIMESTAMP_RESOLUTION_SECONDS:
            return hash_file(path)
        return _hash_file_version(path, hash_json(get_file_signatures([path.resolve()])))
    except OSError as error:
        return type(error).__name__


@lru_cache(4096)
def _hash_file_version(path: Path, signature: str) -> str:
    return hash_file(path)


def _hash_directory(directory: Path) -> str:
    """Hash file metadata recursively, without hidden files, bytecode and results directories."""
    paths, entry_count = [], 0
    for parent, subdirectories, files in directory.walk(follow_symlinks=True):
        entry_count += len(subdirectories) + len(files)
        if entry_count > _MAX_DIRECTORY_ENTRIES:
            return uuid.uuid4().hex
        subdirectories[:] = [
            name
            for name in subdirectories
            if not name.startswith((".", "__pycache__"))
            and not (parent / name / RESULTS_LOCK_FILE).exists()
        ]
        paths += [parent / name for name in files if not name.startswith(".")]
    return hash_json(get_file_signatures([path for path in paths if path.exists()]))
