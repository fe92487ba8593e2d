"""Which cells of a measuring notebook are its steps, and whether they are the shipped ones.

After changing a shipped step, `python scripts/list_steps.py` adds it to `shipped_steps.txt`.
"""

import ast
import re
from pathlib import Path
from typing import Any

from segbench_lib.errors import InputError
from segbench_lib.files import digest, read_json, shipped
from segbench_lib.records import _first_release
from segbench_lib.records._syntax import outline, parse

TRAIN, SWEEP, TUNE = NOTEBOOKS = ("02_train.ipynb", "03_sweep.ipynb", "04_tune.ipynb")
SCREEN = "00_screen.ipynb"  # it has steps too, but no finished work that an edit could make stale
# A user's checkout is also where the notebooks are edited, so the shipped files cannot be their own yardstick.
_SHIPPED = Path(__file__).with_name("shipped_steps.txt")
_GIVEN = {"device", "recipe", "seed", "profile", "overrides", "results", "workdir", "prepared", "retime"}
Cell = dict[str, Any]


class Notebook:
    """The user's copy of a measuring notebook, or else the shipped one. A code cell is a step, or scratch work."""

    def __init__(self, name: str, path: Path | None = None):
        self.name = name
        self.path = path or shipped("notebooks", name)
        self._content = read_json(self.path)
        try:
            code = [cell for cell in self._content["cells"] if cell["cell_type"] == "code"]
            self._parameters = parse("\n".join(_source(cell) for cell in code if _has_tag(cell, "parameters")))
            self._code = [cell for cell in code if not _has_tag(cell, "parameters")]
            self.sources = [_source(cell) for cell in self._code]
        except (KeyError, TypeError, AttributeError):
            raise InputError(f"{self.path} is not a notebook. Delete it, and `segbench init` copies one.") from None
        self._steps = {at for at, cell in enumerate(self._code) if _has_tag(cell, "step")}
        is_tagged = any("open_device" in self.sources[at] for at in self._steps)
        self.predates_tags = name in NOTEBOOKS and not is_tagged
        if self.predates_tags:
            self._find_untagged_steps()

    @property
    def digest(self) -> str:
        """Of the steps' statements, so that splitting or joining cells is no change."""
        own, needed = list[ast.stmt](), self._own_parameters()
        for statement in reversed(self._parameters):
            # Beside values for the steps, that cell may hold what they are worked out from, or a library's switch.
            changed = _changed_names([statement])
            is_call = isinstance(statement, ast.Expr) and not ast.unparse(statement).startswith("print(")
            if changed & (needed | _imported_names(self._parameters)) or is_call:
                own.insert(0, statement)
                needed |= _read_names([statement]) - _GIVEN
        return digest(outline(own + self._step_statements()))

    @property
    def is_edited(self) -> bool:
        return self.digest not in _SHIPPED.read_text().split()

    @property
    def scratch_cells(self) -> int:
        return sum(at not in self._steps and bool(self._statements(at)) for at in range(len(self._code)))

    @property
    def parameters(self) -> set[str]:
        return _changed_names(self._parameters)

    def without_scratch(self) -> dict[str, Any]:
        scratch = {id(cell) for at, cell in enumerate(self._code) if at not in self._steps}
        return self._content | {"cells": [cell for cell in self._content["cells"] if id(cell) not in scratch]}

    def _own_parameters(self) -> set[str]:
        """Those that a step reads and the pipeline does not give."""
        return self.parameters & _read_names(self._step_statements()) - _GIVEN

    def _step_statements(self) -> list[ast.stmt]:
        return [statement for at in sorted(self._steps) for statement in self._statements(at)]

    def _statements(self, at: int) -> list[ast.stmt]:
        # IPython's own lines become calls, so that the rest of their cell still parses.
        pattern = re.compile(r"^([ \t]*)(%%?[A-Za-z].*|![^=].*)$", re.MULTILINE)
        return parse(pattern.sub(lambda found: f"{found[1]}ipython({found[2].strip()!r})", self.sources[at]))

    def _find_untagged_steps(self) -> None:
        """In a copy of the first release's notebook: its cells, those that do their work now, and what they use."""
        released = _first_release.cells(self.name)
        self._steps |= {at for at, cell in enumerate(self._code) if cell.get("id") in released}
        missing = _calls(parse("\n".join(released.values())))
        missing -= _calls(self._step_statements())
        self._steps |= {at for at in range(len(self._code)) if _calls(self._statements(at)) & missing}
        imported = _imported_names(self._step_statements())
        needed: set[str] = set()
        for at in reversed(range(len(self._code))):
            statements = self._statements(at)
            if needed & (_changed_names(statements) | _imported_names(statements) - imported):
                self._steps.add(at)
            if at in self._steps:
                needed = (needed | _read_names(statements)) - _fresh_names(statements)


def _has_tag(cell: Cell, tag: str) -> bool:
    return tag in cell["metadata"].get("tags", [])


def _source(cell: Cell) -> str:
    return "".join(cell["source"])


def _nodes(statements: list[ast.stmt]) -> list[ast.AST]:
    return [node for statement in statements for node in ast.walk(statement)]


def _calls(statements: list[ast.stmt]) -> set[str]:
    """Such as `run.fit` and `sweep.measure 'batch'`. Those that only show something are left out."""
    found = {
        " ".join(map(ast.unparse, [node.func, *(given for given in node.args if isinstance(given, ast.Constant))]))
        for node in _nodes(statements)
        if isinstance(node, ast.Call)
    }
    return {call for call in found if not call.startswith("analysis.")}


def _read_names(statements: list[ast.stmt]) -> set[str]:
    return {node.id for node in _nodes(statements) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def _imported_names(statements: list[ast.stmt]) -> set[str]:
    aliases = [node for node in _nodes(statements) if isinstance(node, ast.alias)]
    return {alias.asname or alias.name.partition(".")[0] for alias in aliases}


def _changed_names(statements: list[ast.stmt]) -> set[str]:
    """Those that are defined or assigned to, as a whole or in part."""
    names = set()
    for node in _nodes(statements):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            while isinstance(node, ast.Attribute | ast.Subscript):
                node = node.value
            if isinstance(node, ast.Name):
                names.add(node.id)
    return names


def _fresh_names(statements: list[ast.stmt]) -> set[str]:
    """Those that are assigned before they are read, so that no earlier cell's value reaches them."""
    fresh: set[str] = set()
    read: set[str] = set()
    for statement in statements:
        read |= _read_names([statement])
        if isinstance(statement, ast.Assign):
            fresh |= _changed_names([statement]) - read
    return fresh
