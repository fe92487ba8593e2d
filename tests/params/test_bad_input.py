"""Whatever the readers of settings and records are given, they answer with a result or a named refusal.

For a longer search: `pytest tests/test_bad_input.py` with SEGBENCH_EXAMPLES=2000.
"""

import base64
import contextlib
import copy
import io
import json
import os
import tempfile
import tracemalloc
import zipfile
from pathlib import Path

import made_up
import pytest
import yaml
from helpers import FORMATS, ROOT, read
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from stopping import as_screening

from segbench_lib import InputError, analysis, params
from segbench_lib.params.derived import check_tuning
from segbench_lib.params.hardware import read_hardware
from segbench_lib.params.saved import load_saved, save_settings
from segbench_lib.params.yaml_text import parse_pairs
from segbench_lib.records.folder import read_folder
from segbench_lib.records.importing import import_files

EXAMPLES = int(os.environ.get("SEGBENCH_EXAMPLES", "40"))
searching = settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
GONE = object()
NUMBERS = [0, -1, 1, 0.5, 1e-320, 1e308, 2**63, 10**400, float("nan"), float("inf")]
TEXTS = ["", " ", "x", "0", "none", "\0", "\ud800", "²", "1,5", "~nobody", "a/../b", "kaggle:\0", "{", "9" * 5000]
ODD = st.sampled_from([GONE, None, True, *NUMBERS, *TEXTS, [], {}, [[]], [None], {"<<": 1}, {"a": {"b": []}}])
VALUES = st.one_of(ODD, ODD, st.text(max_size=8), st.lists(st.sampled_from(NUMBERS + TEXTS), max_size=3))


def places(value, path=()):
    """Every key, and the first item of every list."""
    inner = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    return [found for key, item in inner for found in [(*path, key), *places(item, (*path, key))]]


def with_value(document, place, value):
    document = part = copy.deepcopy(document)
    for key in place[:-1]:
        part = part[key]
    if value is GONE:
        del part[place[-1]]
    else:
        part[place[-1]] = value
    return document


def mutated(document):
    return st.builds(with_value, st.just(document), st.sampled_from(places(document)), VALUES)


@st.composite
def spliced(draw, raw):
    at = draw(st.integers(0, len(raw)))
    return raw[:at] + draw(st.binary(max_size=4)) + raw[at + draw(st.sampled_from([0, 1, 4, len(raw)])) :]


def files(document, dump=json.dumps):
    changed = mutated(document).map(lambda found: dump(found).encode())
    return st.one_of(changed, changed, changed, spliced(dump(document).encode()), st.binary(max_size=30))


@contextlib.contextmanager
def given_file(name, raw):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(InputError):
        (path := Path(folder, name)).write_bytes(raw)
        yield path


PROFILE = params.load("cluster-example", {"model": "a:b", "model_args.depth": 3}).model_dump(mode="json")
PROFILE["extends"] = "quick"
HARDWARE = yaml.safe_load((ROOT / "params" / "hardware.yaml").read_text())
OWNED = {"purchase_usd": 1, "life_years": 1, "utilisation": 1, "usd_per_kwh": 1, "host_watts": 1, "cards": 2}
HARDWARE |= {"cards": HARDWARE["cards"][2:3], "machines": {"owned": OWNED, "rented": {"usd_per_hour": 1}}}
RUN = made_up.records([made_up.Card("A", 100, seeds=1, epochs=3)])[0]
RECORDS = {name: read(FORMATS / f"{name}.json") for name in ("failed_run", "sweep_cpu", "tuning")}
RECORDS |= {"result": RUN, "launch": as_screening(RUN)}


@searching
@given(files(PROFILE) | files(PROFILE, yaml.safe_dump))
def test_a_profile(raw):
    with given_file("mine.yaml", raw) as path:
        found = params.load(path, {}, path.parent)
        save_settings(found, "report")
        check_tuning(found)


@searching
@given(st.sampled_from(places(PROFILE)), VALUES, st.sampled_from([str, ascii]))
def test_a_pair_on_the_command_line(place, value, worded):
    with contextlib.suppress(InputError):
        params.load("smoke", parse_pairs([f"{'.'.join(map(str, place))}={worded(value)}"])).model_dump_json()


@searching
@given(files(HARDWARE))
def test_a_hardware_table(raw):
    with given_file("prices.yaml", raw) as path:
        for machine in ("owned", "rented", None):
            read_hardware(path).price(machine, "H200", 2, 300)


def take(path, machine=None):
    import_files([path], where := params.load("quick", {}, path.parent), machine)
    assert not read_folder(where.results_folder).unreadable
    evidence = analysis.load("quick", path.parent)
    assert all(table is not None for table in (evidence.verdicts, evidence.sweep_points, evidence.trials))


@pytest.mark.parametrize("kind", RECORDS)
@settings(searching, max_examples=EXAMPLES // 2)
@given(st.data())
def test_a_record(kind, data):
    with given_file("record.json", data.draw(files(RECORDS[kind]))) as path:
        take(path, data.draw(st.sampled_from([None, "lab"])))


@settings(searching, max_examples=EXAMPLES // 2)
@given(st.data())
def test_a_file_of_the_study(shared, data):
    with given_file("record.json", data.draw(files(read(shared / "study-results" / "results_cuda.json")))) as path:
        take(path)


def packed(entries, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as bundle:
        for name, value in entries.items():
            bundle.writestr(zipfile.ZipInfo(name), json.dumps(value), method)
    return file.getvalue()


BUNDLE = {"evidence.json": {"format": 1}, "settings.yaml": {"seeds": [1], "target_miou": 0.5, "data": "x"}}
BUNDLE |= {"hardware.yaml": HARDWARE, "records/failed_run.json": RECORDS["failed_run"]}


@searching
@given(mutated(BUNDLE).map(packed) | spliced(packed(BUNDLE)), st.booleans())
def test_a_report(raw, is_page):
    page = b'<a href="data:application/zip;base64,' + base64.b64encode(raw) + b'">'
    with given_file("report.html", page if is_page else raw) as path:
        import_files([path], params.load("quick", {}, path.parent))
        load_saved(None, {}, str(path.parent))


@pytest.mark.parametrize("seeds", [range(1001), range(10**12), ",".join(map(str, range(5000)))], ids=["a", "b", "c"])
def test_too_many_seeds_are_refused(seeds):
    with pytest.raises(InputError, match="seeds .* at most 1000"):
        params.load("smoke", {"seeds": seeds})


@pytest.mark.parametrize("filling", ["{}", "1", "[[[]]]"])
def test_a_record_that_would_swell_in_memory_is_refused_before_it_does(tmp_path, filling):
    items = f"{filling}," * 2_000_000
    (path := tmp_path / "big.json").write_text(json.dumps(RUN)[:-1] + f', "x": [{items}0]}}')
    settings = params.load("quick", {}, tmp_path)
    tracemalloc.start()
    with pytest.raises(InputError, match="past the limit for a record"):
        import_files([path], settings)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1.5 * path.stat().st_size
