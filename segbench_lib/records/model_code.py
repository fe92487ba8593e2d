"""The files behind a user's model, `package.module:function`: its code, what that imports, and its weights.

Reading the source finds most of them, and needs no torch. Names that are only worked out while the model is built
are found by `watch_files`, in a process of its own.
"""

import ast
import contextlib
import hashlib
import importlib
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from segbench_lib.errors import InputError
from segbench_lib.files import PACKAGE, digest, from_project, project_folder
from segbench_lib.records.schema import Stored
from segbench_lib.records.syntax import outline, parse

_WEIGHTS = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".npy", ".npz", ".pkl", ".h5", ".onnx", ".tar")
# With one of these about, a definition may be used though nothing names it. `load` may unpickle a class.
_REFLECTION = {
    "getattr", "globals", "vars", "eval", "exec", "getmembers", "load", "metaclass", "__dict__", "__subclasses__",
    "__init_subclass__", "__getattr__",
}  # fmt: skip


class OpenedFiles(Stored):
    """What building a model touched. Paths inside the project are relative, so that it can be moved."""

    search_path: list[str]
    files: list[str]


def model_files(model: str, watched: OpenedFiles | None = None) -> dict[Path, str]:
    """Return each of a model's files, with a digest of what in it can matter. A built-in model has none."""
    if ":" not in model:
        return {}
    module, _, builder = model.partition(":")
    seen = watched or OpenedFiles(search_path=_search_path(), files=[])
    reader = _ImportFollower([str(project_folder() / folder) for folder in seen.search_path], builder)
    reader.read(module)
    found = {path: _code_digest(statements) for path, statements in reader.used().items()}
    for path in [*reader.named_weights(), *((project_folder() / name).absolute() for name in seen.files)]:
        if path not in found and path.is_file():
            found[path] = _code_digest(parse(path.read_bytes())) if path.suffix == ".py" else file_digest(path)
    return found


def with_loss(files: dict[Path, str], loss: str) -> dict[Path, str]:
    """Add the files of a user's loss to a model's. A file that holds both counts with the parts that either uses."""
    own = model_files(loss)
    return files | {path: digest(files[path], content) if path in files else content for path, content in own.items()}


def imported_packages(function: str) -> set[str]:
    """Return the top-level names that a user's function imports, itself or through the user's other modules."""
    if ":" not in function:
        return set()
    module, _, name = function.partition(":")
    reader = _ImportFollower([str(project_folder() / folder) for folder in _search_path()], name)
    reader.read(module)
    return reader.packages


def file_digest(path: Path) -> str:
    try:
        status = path.stat()
        return _content_digest(path, status.st_size, status.st_ctime_ns)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def watch_files(build: Callable[[], object]) -> OpenedFiles:
    """List the user's files that `build` imports or reads. The hook cannot be taken off, so the process should end."""
    read: set[Path] = set()
    written: set[Path] = set()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            path = Path(os.path.abspath(os.fsdecode(arguments[0])))  # noqa: PTH100 (links keep their names)
            (written if arguments[2] & (os.O_WRONLY | os.O_RDWR) else read).add(path)

    with contextlib.suppress(ImportError):  # it opens files in Rust, where the hook sees nothing
        safetensors: Any = importlib.import_module("safetensors")
        safe_open = safetensors.safe_open

        def noting_open(filename: str, *more: Any, **options: Any) -> Any:
            note("open", (filename, "r", os.O_RDONLY))
            return safe_open(filename, *more, **options)

        safetensors.safe_open = noting_open
    before = set(sys.modules)
    sys.addaudithook(note)
    with contextlib.suppress(Exception):  # the run meets the same error, and explains it
        build()
    modules = [
        vars(module).get("__file__") for name, module in list(sys.modules.items()) if name not in before and module
    ]
    sources = {Path(file) for file in modules if file}
    # Elsewhere lie the system's files and libraries' caches, which change for reasons of their own.
    homes = {project_folder(), *(path.parent for path in sources if not _is_library(path.parent))}
    inputs = {
        path
        for path in read - written
        if path.suffix in _WEIGHTS or path.suffix != ".pyc" and any(map(path.is_relative_to, homes))
    }
    files = [path for path in sources | inputs if path.is_file() and not _is_library(path.parent)]
    return OpenedFiles(search_path=_search_path(), files=sorted(map(from_project, files)))


class _ImportFollower:
    """Follows imports from the builder's module, and names from the builder."""

    def __init__(self, search_path: list[str], builder: str):
        self._search_path = search_path
        self.packages: set[str] = set()
        self._names = {builder}
        self._texts: set[str] = set()
        self._modules: dict[Path, list[ast.stmt]] = {}
        self._waiting: list[tuple[ast.stmt, str]] = []  # with the package that relative imports start from

    def read(self, module: str) -> None:
        """Follow everything that the builder in this module can reach."""
        self._add(module)
        while ready := [entry for entry in self._waiting if self._is_used(entry[0])]:
            self._waiting = [entry for entry in self._waiting if not self._is_used(entry[0])]
            for statement, package in ready:
                for node in ast.walk(statement):
                    self._visit(node, package)

    def used(self) -> dict[Path, list[ast.stmt]]:
        """Return each file's statements, without functions and classes that nothing names, such as another model."""
        return {path: list(filter(self._is_used, statements)) for path, statements in self._modules.items()}

    def named_weights(self) -> Iterator[Path]:
        """Find the files of weights whose paths stand in the source."""
        homes = {project_folder(), *(path.parent for path in self._modules)}
        # A path may be joined from several texts, and a library that opens it in C++ is not seen doing so.
        homes |= {
            home / text
            for home in homes
            for text in self._texts
            if text.isidentifier() and len(text) < 64 and (home / text).is_dir()
        }
        for text in self._texts:
            if text.endswith(_WEIGHTS):
                paths = (os.path.abspath(home / os.path.expanduser(text)) for home in homes)  # noqa: PTH100, PTH111
                yield from map(Path, filter(os.path.isfile, paths))

    def _is_used(self, statement: ast.stmt) -> bool:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
            return bool(statement.orelse)
        if not isinstance(statement, ast.FunctionDef | ast.ClassDef) or statement.decorator_list:
            return True
        return statement.name in self._names or statement.name in _REFLECTION or bool(self._names & _REFLECTION)

    def _visit(self, node: ast.AST, package: str) -> None:
        for field in ("id", "attr", "name", "arg"):
            name = getattr(node, field, None)
            if isinstance(name, str):
                self._names.add(name)
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            self._names.add(node.value)
            self._texts.add(node.value)
        elif isinstance(node, ast.Import):
            for alias in node.names:
                self._add(alias.name)
        elif isinstance(node, ast.ImportFrom):
            start = package.rsplit(".", node.level - 1)[0] if node.level else ""
            for alias in node.names:  # each may be a module itself
                self._add(".".join(filter(None, [start, node.module, alias.name])))

    def _add(self, module: str) -> None:
        """Read a module, and the packages above it."""
        folders = self._search_path
        parts = module.split(".")
        self.packages.add(parts[0])
        for depth, part in enumerate(parts):
            spec = None if part == PACKAGE.name else PathFinder.find_spec(part, folders)
            if spec is None:
                return
            # A namespace package's own list would be worked out afresh from sys.path.
            folders = [str(Path(folder, part)) for folder in folders if Path(folder, part).is_dir()]
            if spec.origin:
                folders = spec.submodule_search_locations or []
            path = Path(spec.origin or "")
            if path.suffix == ".py" and path not in self._modules:
                self._modules[path] = parse(path.read_bytes())
                package = ".".join(parts[: depth + bool(folders)])
                self._waiting += [(statement, package) for statement in self._modules[path]]


def _search_path() -> list[str]:
    folders = dict.fromkeys([project_folder(), *(project_folder() / entry for entry in sys.path)])
    return [from_project(folder) for folder in folders if folder == project_folder() or not _is_library(folder)]


def _is_library(folder: Path) -> bool:
    """Say whether a folder holds installed libraries. Those belong to the machine, not to the model."""
    if {"site-packages", "dist-packages", PACKAGE.name} & set(folder.parts):
        return True
    if folder.is_relative_to(sysconfig.get_path("stdlib")):
        return True
    return any(_holds_wheels(above) for above in (folder, *folder.parents) if str(above) in sys.path)


@cache
def _holds_wheels(folder: Path) -> bool:
    return folder != project_folder() and any(folder.glob("*.dist-info"))


def _code_digest(statements: list[ast.stmt]) -> str:
    return digest(outline(statements))


@cache
def _content_digest(path: Path, size: int, changed_ns: int) -> str:
    with path.open("rb") as file:
        content = hashlib.sha256()
        while block := file.read(2**20):
            content.update(block)
    return content.hexdigest()[:16]
