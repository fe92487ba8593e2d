"""What makes the library's tree easy to find one's way in. `make lint` checks the directions of its imports."""

import ast
from collections import Counter

from helpers import ROOT

MODULES = sorted(ROOT.glob("segbench_lib/**/*.py"))


def test_modules_have_plain_names_and_say_what_they_are_for():
    assert len(MODULES) > 100
    assert not [path for path in MODULES if path.name.startswith("_") and not path.name.startswith("__")]
    assert not [path for path in MODULES if not ast.get_docstring(ast.parse(path.read_text()))]


def test_no_two_classes_share_a_name():
    nodes = [node for path in MODULES for node in ast.walk(ast.parse(path.read_text()))]
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert names["Run"] == 1 and [name for name, count in names.items() if count > 1] == []
