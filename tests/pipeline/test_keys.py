"""What does and does not change a key."""

import importlib
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from helpers import ROOT, read

from segbench_lib import InputError
from segbench_lib.cli import main
from segbench_lib.params import Params, schema
from segbench_lib.records import cache
from segbench_lib.records.cache import code_digest, run_key, same_method, sweep_key, tuning_key
from segbench_lib.records.model_code import OpenedFiles, model_files
from segbench_lib.records.notebooks import NOTEBOOKS, SWEEP, TRAIN, Notebook

NET = "import blocks\n\ndef build(classes):\n    return blocks.stack(classes)\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    importlib.invalidate_caches()


def keys(fingerprint="f", **values):
    settings = Params(**values)
    return run_key(settings, fingerprint), sweep_key(settings), tuning_key(settings, fingerprint)


def cell(source, *tags, id="added"):
    return {"cell_type": "code", "id": id, "metadata": {"tags": list(tags)}, "source": source}


def released(name=TRAIN, release="f199d14"):
    with tarfile.open(ROOT / "tests" / "formats" / release / "project.tar.xz") as project:
        return json.load(project.extractfile(f"./notebooks/{name}"))["cells"]


def todays(name=TRAIN):
    return read(ROOT / "notebooks" / name)["cells"]


def save(cells, name=TRAIN):
    write(f"notebooks/{name}", json.dumps({"cells": cells}))
    return Notebook(name)


def position(cells, text):
    return next(
        at for at, found in enumerate(cells) if found["cell_type"] == "code" and text in "".join(found["source"])
    )


def test_keys_are_those_that_the_first_release_gave():
    """The expected values were printed by that release."""
    assert keys() == ("ca4441af4c92d286", "174a224a3ea2e792", "4765c0bbcb18730e")
    assert same_method("afd1ce9ccf097800") == same_method("62e6f46bf15ddb27") == code_digest("unet") == "method 1"
    assert same_method("aaaa4e3fe8715a26") == "aaaa4e3fe8715a26"


@pytest.mark.parametrize(
    ("change", "stale"),
    [
        ({"seeds": [7], "devices": "cuda", "machine": "a", "compare_models": "segformer", "retimes": 0}, [0, 0, 0]),
        ({"tune": {"workers": 3, "strategies": "grid"}}, [0, 0, 0]),
        ({"fingerprint": "g"}, [1, 0, 1]),
        ({"epochs": 9}, [1, 0, 1]),
        ({"batch_size": 2}, [1, 1, 1]),
        ({"probe_steps": 4}, [1, 0, 0]),
        ({"sweep": {"repeats": 9}}, [0, 1, 0]),
        ({"target_miou": 0.5}, [0, 0, 1]),
    ],
)
def test_each_key_follows_its_own_settings(change, stale):
    assert [old != new for old, new in zip(keys(), keys(**change), strict=True)] == stale


def test_a_stated_method_makes_its_own_work_stale(monkeypatch):
    before = keys()
    monkeypatch.setitem(cache.METHODS, SWEEP, 2)
    assert [old != new for old, new in zip(before, keys(), strict=True)] == [False, True, False]


def test_a_later_setting_counts_only_off_its_default_and_a_file_by_its_content(monkeypatch):
    class Training(schema.TrainingSettings):
        start_from: str | None = None

    class Later(Params, Training):
        pass

    def later(**values):
        return run_key(Later(**values), "f"), sweep_key(Later(**values)), tuning_key(Later(**values), "f")

    before = keys()
    monkeypatch.setattr(cache, "TrainingSettings", Training)
    write("a.pt", "1")
    write("b.pt", "1")
    write("c.pt", "2")
    assert later() == later(start_from=None) == before
    assert later(start_from="a.pt") == later(start_from="b.pt")
    assert len({*before, *later(start_from="a.pt"), *later(start_from="c.pt")}) == 9


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_shipped_notebooks_of_every_release_are_the_same_method(name):
    assert not Notebook(name).is_edited, "run: python scripts/list_steps.py"
    assert not save(released(name), name).is_edited
    assert not save([found | {"id": f"new-{at}"} for at, found in enumerate(released(name))], name).is_edited


@pytest.mark.parametrize("cells", [released, todays])
@pytest.mark.parametrize(
    "scratch",
    ["1 / 0", "not python", "%timeit run.test()", "import torch\nresult = 3", "from segbench_lib import analysis"],
)
def test_a_scratch_cell_is_neither_run_nor_counted(cells, scratch):
    edited = cells()
    edited.insert(position(edited, "run.fit("), cell(scratch))
    assert save(cells()).without_scratch() == save(edited).without_scratch() and code_digest("unet") == "method 1"


@pytest.mark.parametrize("cells", [released, todays])
def test_an_edited_or_added_step_counts_but_its_layout_does_not(cells):
    def code(old, new):
        edited = cells()
        found = edited[position(edited, old)]
        found["source"] = "".join(found["source"]).replace(old, new)
        save(edited)
        return code_digest("unet")

    assert code("run.warm_up()", "run.warm_up(  # a remark\n)") == "method 1"
    assert code("run.warm_up()", "pass") != "method 1"
    assert save([*cells(), cell("print(1)", "step")]).is_edited
    assert cell("print(1)", "step") in Notebook(TRAIN).without_scratch()["cells"]


def test_values_tried_in_the_parameters_cell_do_not_count_unless_a_step_of_the_user_reads_them():
    tried = save([cell("seed = 4\nepochs = 9\nretime = 2", "parameters"), *released()])
    assert not tried.is_edited
    own = [save([cell(f"width = {value}", "parameters"), *released(), cell("use(width)", "step")]) for value in (1, 2)]
    assert own[0].digest != own[1].digest


@pytest.mark.parametrize("name", ["01_prepare_data.ipynb", TRAIN, "05_report.ipynb"])
def test_an_untagged_copy_is_refused_with_its_upgrade_step_before_any_work(name, tmp_path, capsys):
    write(f"notebooks/{name}", json.dumps({"cells": released(name, "7283155")}))
    assert main(["report", "--profile=smoke"]) == 2
    said = capsys.readouterr().err
    assert f"{name} has no cell with the tag" in said and "segbench init" in said
    assert not (tmp_path / "executed").exists()


def test_a_file_that_is_no_notebook_is_refused():
    write(f"notebooks/{TRAIN}", "[]")
    with pytest.raises(InputError, match="not a notebook"):
        keys()


PACKAGE = {
    "nets/__init__.py": "",
    "nets/main.py": "from .parts import conv\nW = 'w.pt'\ndef build(n):\n    import space.deep\n    return conv(n)\n",
    "nets/parts.py": "from . import sizes\ndef conv(n):\n    return n * 2\n",
    "nets/sizes.py": "K = 3",
    "nets/unused.py": "a = 1",
    "nets/w.pt": "weights",
    "space/deep.py": "from ..nothing import x\nimport space.inner.leaf",
    "space/inner/leaf.py": "b = 1",
}


@pytest.mark.parametrize(
    ("name", "text", "stale"),
    [
        (
            "nets/parts.py",
            '"""Doc."""\nfrom . import (sizes)\n\n\ndef conv(n):  # why\n  "Doc."\n  return (n*2)\n',
            False,
        ),
        ("nets/main.py", PACKAGE["nets/main.py"] + "def other(n):\n    import nets.unused\n", False),
        ("nets/main.py", PACKAGE["nets/main.py"] + "if __name__ == '__main__':\n    print(1)\n", False),
        ("nets/unused.py", "a = 2", False),
        ("nets/parts.py", PACKAGE["nets/parts.py"].replace("2", "2.0"), True),
        ("nets/parts.py", PACKAGE["nets/parts.py"] + "@register\ndef other(): pass\n", True),
        ("nets/parts.py", "def (", True),
        ("nets/__init__.py", "a = 1", True),
        ("nets/sizes.py", "K = 5", True),
        ("space/inner/leaf.py", "b = 2", True),
        ("nets/w.pt", "retrained", True),
    ],
)
def test_the_users_model_counts_with_what_it_imports_and_loads(name, text, stale):
    for path, content in PACKAGE.items():
        write(path, content)
    before = keys(model="nets.main:build")
    write(name, text)
    assert [old != new for old, new in zip(before, keys(model="nets.main:build"), strict=True)] == [stale] * 3


def test_a_function_that_is_looked_up_by_a_computed_name_counts():
    source = "def build(n):\n    return globals()['net' + str(n)]()\ndef net3():\n    return {}\n"
    write("net.py", source.format(1))
    before = code_digest("net:build")
    write("net.py", source.format(2))
    assert code_digest("net:build") != before


def test_watching_a_build_finds_names_that_are_only_worked_out_then(tmp_path):
    lines = [
        "import importlib, os, sys, yaml",
        "sys.path.insert(0, 'vendor')",
        "def build():",
        "    importlib.import_module('blo' + 'cks')",
        "    open('log.txt', 'a').write('built'), open('log.txt').read()",
        "    open('sizes.yaml').read(), open(os.environ['WEIGHTS']).read(), open(os.environ['CACHE']).read()",
        "    raise ValueError",
    ]
    write("project/net.py", "\n".join(lines))
    for name in ("project/vendor/blocks.py", "project/sizes.yaml", "far/w.ckpt", "far/fonts.json"):
        write(name, "")
    code = "from segbench_lib.records.model_code import watch_files\n"
    code += "print(watch_files(lambda: __import__('net').build()).model_dump_json())"
    variables = {"WEIGHTS": f"{tmp_path}/far/w.ckpt", "CACHE": f"{tmp_path}/far/fonts.json", "PYTHONPATH": str(ROOT)}
    os.chdir("project")
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables)
    found = model_files("net:build", OpenedFiles.model_validate_json(printed))
    assert {path.name for path in found} == {"net.py", "blocks.py", "sizes.yaml", "w.ckpt"}


@pytest.mark.parametrize(
    "source", ["cores = {}\nwidth = cores // 2", "import torch\ntorch.x.enabled = {}", "set_up({})"]
)
def test_what_the_parameters_cell_does_for_the_steps_counts(source):
    digests = {
        save([cell(source.format(n), "parameters"), *released(), cell("use(width)", "step")]).digest for n in (2, 4)
    }
    assert len(digests) == 2


def test_weights_whose_path_is_joined_from_texts_count():
    write("net.py", "def build(n):\n    return load(HERE / 'weights' / 'enc.pt')")
    digests = set()
    for content in ("a", "bb"):
        write("weights/enc.pt", content)
        digests.add(code_digest("net:build"))
    assert len(digests) == 2


def test_a_scratch_cell_in_the_data_notebook_is_not_run():
    save([cell("x = 1", "parameters"), cell("prepare()", "step"), cell("my_typo")], "01_prepare_data.ipynb")
    assert len(Notebook("01_prepare_data.ipynb").without_scratch()["cells"]) == 2


def test_a_sweep_depends_on_momentum_only_where_that_changes_the_step(tmp_path):
    def key(optimizer, momentum):
        return sweep_key(Params(optimizer=optimizer, momentum=momentum, workdir=tmp_path))

    assert key("sgd", 0) != key("sgd", 0.9) == key("sgd", 0.5) and key("adam", 0) == key("adam", 0.9)
