"""Python source without what cannot alter a run: comments, docstrings and layout."""

import ast
import warnings
from typing import Any


def parse(source: str | bytes) -> list[ast.stmt]:
    """Parse a source into statements. One that does not parse stands as a single call on its text."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of the same things when it runs the code
            return [statement for statement in ast.parse(source).body if not _is_remark(statement)]
    except (SyntaxError, ValueError):
        return [ast.Expr(ast.Call(ast.Name("unparsed", ast.Load()), [ast.Constant(source)], []))]


def outline(node: Any) -> Any:
    """Turn a syntax tree into JSON. Empty fields are left out, since each version of Python adds some."""
    if isinstance(node, list):
        return [outline(item) for item in node if not _is_remark(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # some Pythons leave empty pieces in an f-string
        return ["JoinedStr", [piece for piece in outline(node.values) if piece != "''"]]
    if isinstance(node, ast.AST):
        fields = {name: outline(value) for name, value in ast.iter_fields(node)}
        return [type(node).__name__, {name: value for name, value in fields.items() if value not in (None, [])}]
    return node


def _is_remark(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
