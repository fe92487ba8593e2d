"""Planted secrets are searched for in everything that a command writes."""

import base64
import io
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import FORMATS, ROOT, read, segbench, write_pairs

from segbench_lib import InputError, params
from segbench_lib.params.saved import save_settings
from segbench_lib.pipeline.discovery import FoundDevice
from segbench_lib.pipeline.environments import python_for
from segbench_lib.pipeline.tasks import list_tasks
from segbench_lib.records.folder import read_folder
from segbench_lib.records.redact import Scrubber
from segbench_lib.records.schema import Failure
from segbench_lib.remote import slurm

TOKENS = ["hunter2", "c0rrect-horse", "battery-staple", "from-the-shell", "out-of-a-file"]
ENVIRONMENT = {
    "python": sys.executable,
    "variables": {"HF_TOKEN": TOKENS[0], "PLAIN": TOKENS[1], "PASSED_ON": "$OUTER_KEY", "BACKEND": "inductor"},
    "setup": [f"export API_KEY='{TOKENS[2]}'", 'export HUB_TOKEN="$(cat token.txt 2>/dev/null)"'],
}
MODEL = """
import os, sys, torch

def _told():
    names = ["HF_TOKEN", "PLAIN", "API_KEY", "PASSED_ON", "HUB_TOKEN"]
    return " ".join([*map(os.environ.get, names), os.getcwd(), __file__])

def chatty(classes):
    print("chatty:", _told())
    print(_told(), file=sys.stderr)
    open("seen.txt", "w").write(_told())
    return torch.nn.Conv2d(3, classes, 1)

class Failing(torch.nn.Conv2d):
    def forward(self, images):
        if len(images) < 4:  # the check of a new model
            return super().forward(images)
        raise OSError(f"no room in '/scratch/Mallory Q/cache' for {_told()}")

def failing(classes):
    return Failing(3, classes, 1)
"""


def texts(path):
    """All that a file says, whatever it is packed in."""
    if path.suffix == ".pdf":
        return subprocess.check_output(["pdftotext", path, "-"], text=True) if shutil.which("pdftotext") else ""
    text = path.read_bytes().decode("latin-1")
    for kind, packed in re.findall(r"data:(application/zip|text/csv|image/svg)[^,]*base64,([\w+/=]+)", text):
        content = base64.b64decode(packed)
        if kind == "application/zip":
            bundle = zipfile.ZipFile(io.BytesIO(content))
            content = b"".join(map(bundle.read, bundle.namelist()))
        text += content.decode("latin-1")
    return text


def holders(folder, secrets):
    found = {path: texts(path) for path in folder.rglob("*") if path.is_file() and not path.parent.match(".private")}
    return {(path.name, secret) for path, text in found.items() for secret in secrets if secret in text}


def test_a_command_hands_its_tokens_to_the_kernels_and_to_nobody_else(tmp_path):
    project, work = tmp_path / "Mallory's project", tmp_path / "Mallory Q" / "work"
    data = write_pairs(tmp_path / "Mallory frames" / "streets")
    project.mkdir()
    (project / "token.txt").write_text(TOKENS[4])
    (project / "nets.py").write_text(MODEL)
    (project / "classes.csv").write_text("id,name\n0,road\n1,car\n2,sky\n")
    profile = {"extends": "smoke", "environments": {"cpu": ENVIRONMENT}, "recipes": "reference", "epochs": 1}
    profile |= {"model": "nets:chatty", "compare_models": "nets:failing", "workers": 0, "devices": "cpu"}
    (project / "mine.yaml").write_text(json.dumps(profile | {"classes": str(project / "classes.csv")}))
    where = ["--profile", "mine.yaml", "--workdir", work, "--data", data]
    done = segbench("report", *where, expect=1, cwd=project, OUTER_KEY=TOKENS[3], PYTHONPATH=str(ROOT))
    assert (project / "seen.txt").read_text().split()[:5] == TOKENS
    assert "chatty: <secret>" in done.stdout and not [token for token in TOKENS if token in done.stdout + done.stderr]
    assert not holders(work, TOKENS)
    assert [path.stat().st_mode & 0o077 for path in work.glob("executed/.private/*")] == [0]
    # These say where the data lies, so that the next command finds it.
    needed = {"params_report.yaml", "dataset.json", "plan.json"}
    for part in ("report", "executed/mine"):
        assert {name for name, _ in holders(work / part, ["Mallory", str(ROOT)])} <= needed
    assert "no room in" in texts(work / "report" / "report.html")
    assert "nets.py" in texts(next(work.glob("executed/mine/02_train_*failing*.ipynb")))


@pytest.fixture
def saved(tmp_path):
    settings = params.load("smoke", {"environments": {"cpu": ENVIRONMENT}, "devices": "cpu", "cluster": {}}, tmp_path)
    save_settings(settings, "report")
    return settings


def test_saved_settings_give_the_environments_back_to_their_owner_alone(saved, tmp_path):
    path = saved.results_folder / "params_report.yaml"
    assert params.load(path) == saved
    variables = params.load(path, {"environments.cpu.variables.MORE": "1"}).environments["cpu"].variables
    assert variables == ENVIRONMENT["variables"] | {"MORE": "1"}
    shutil.rmtree(tmp_path / "executed" / ".private")
    with pytest.raises(InputError, match="environments_file=none"):
        python_for(params.load(path), "cpu")  # the settings still open, but nothing runs in the wrong Python
    assert python_for(params.load(path, {"environments_file": None}), "cpu").command == [sys.executable]


def test_no_variable_or_set_up_line_is_on_a_command_line(saved):
    python = python_for(saved, "cpu")
    assert not [word for word in (*TOKENS, "HF_TOKEN", "inductor") if word in " ".join(python.command)]
    code = "import os; print(os.environ['HF_TOKEN'], [name for name in os.environ if name.startswith('SEGBENCH_SET')])"
    printed = subprocess.check_output([*python.command, "-c", code], env=os.environ | python.variables, text=True)
    assert printed == f"{TOKENS[0]} []\n"


def test_a_copied_folders_saved_profiles_work_on_the_copy(saved, tmp_path):
    (tmp_path / "prices.yaml").write_text("cards: []")
    save_settings(saved.changed(hardware_table=str(tmp_path / "prices.yaml")), "report")
    (saved.results_folder / "tuned.yaml").write_text("name: smoke-tuned")
    (saved.results_folder / ".lock").touch()
    copy = tmp_path.with_name(f"{tmp_path.name}-copy")
    shutil.copytree(tmp_path, copy)
    shutil.rmtree(tmp_path)
    folder = (copy / "executed/smoke").rename(copy / "executed/renamed")
    found = params.load(folder / "params_report.yaml")
    assert (found.results_folder, found.hardware_table) == (folder, str(copy / "prices.yaml"))
    assert found.environments == saved.environments
    assert params.load(folder / "tuned.yaml").results_folder == copy / "executed/renamed-tuned"
    with pytest.raises(InputError, match="would work on the original"):
        params.load(folder.rename(copy / "stray") / "params_report.yaml")


def test_a_jobs_files_hold_no_token_and_a_requeued_job_still_has_them(saved, tmp_path, monkeypatch):
    for name in ("sbatch", "srun"):
        (tmp_path / name).write_text("#!/bin/sh\necho job $$\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    slurm.submit(saved, list_tasks(saved, ["report"], {"cpu": FoundDevice(torch="2", is_elsewhere=True)}, False))
    assert not holders(tmp_path, TOKENS)
    task = pickle.loads(next(saved.results_folder.glob("slurm/*_submitted.pkl")).read_bytes()).function
    requeued = pickle.dumps(task.checkpoint())
    assert TOKENS[0].encode() not in requeued
    given, task = [], pickle.loads(requeued).function
    task.work = lambda settings, *_: given.append(settings)
    task()
    assert given == [saved]


def test_a_failure_that_the_first_release_recorded_is_scrubbed_when_read(tmp_path):
    (tmp_path / "params_report.yaml").write_text(json.dumps({"environments": {"cpu": ENVIRONMENT}}))
    reason = f"OSError: {TOKENS[1]} may not open /scratch/mallory/tmp/x.bin"
    (tmp_path / "failed_run.json").write_text(json.dumps(read(FORMATS / "failed_run.json") | {"reason": reason}))
    assert read_folder(tmp_path).of(Failure)[0].reason == "OSError: <secret> may not open <path>"


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ("cannot open /scratch/mallory/x.bin.", "cannot open <path>."),
        ("in '/scratch/Mallory Q' or /u/Mallory Q/a", "in '<path>' or <path>"),
        ("File \x1b[32m~/mallory/net.py:12\x1b[39m, in f", "File net.py:12, in f"),
        ("g++ -I/u/mallory/include and ../mallory/a", "g++ -I<path> and <path>"),
        ("PATH=/usr/bin:/u/mallory/bin", "PATH=<path>"),
        ("file:///u/mallory", "file://<path>"),
        ("<td>/u/mallory</td>", "<td><path></td>"),
        ("saved /my work/executed/a.json in '/my work'", "saved ./executed/a.json in '.'"),
        ("/my work/mallory/a", "<path>"),
        ("https://me:pw@host/a/b?token=abc&x=1", "https://<secret>@host/a/b?<secret>&x=1"),
        ("401 for Authorization: Bearer abc123def.", "401 for Authorization: Bearer <secret>."),
        ("with hf_AbCdEfGhIjKlMnOpQr and api_key='x9y8z7w6'", "with <secret> and api_key='<secret>'"),
        ("the bearer of news; token: missing; hf_hub_download_from_the_cache", None),
        ("12 it/s, 70/15/15, [1/3], a / b, inductor, kaggle:a/b, <b>x</b><br/>", None),
        ('<img src="data:image/jpeg;base64,/9j/4A+/AA/Q">', None),
    ],
)
def test_only_what_is_private_goes(text, scrubbed):
    settings = params.load("smoke", {"environments": {"cpu": ENVIRONMENT}}, "/my work")
    assert Scrubber(settings).text(text) == (scrubbed or text)


@pytest.mark.parametrize(
    ("environment", "secret"),
    [
        ({"setup": "export GH=$(echo ghp_abc123456789)"}, "ghp_abc123456789"),
        ({"setup": "export KAGGLE_KEY=abcdef&&true"}, "abcdef"),
        ({"setup": 'curl -H "Authorization: Bearer sesame" x'}, "sesame"),
        ({"setup": "login --password 'a b, c!'"}, "a b, c!"),
        ({"variables": {"DB": "user=bob password=sesame"}}, "sesame"),
        ({"variables": {"AWS_SECRET_ACCESS_KEY": "/Xk9zz+abc"}}, "/Xk9zz+abc"),
    ],
)
def test_a_secret_is_found_however_it_was_given(environment, secret):
    scrubber = Scrubber(params.load("smoke", {"environments": {"cpu": environment}}))
    assert scrubber.without_secrets(f"refused: {secret}.") == "refused: <secret>."


def test_a_message_keeps_what_a_bug_report_needs():
    variables = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "A": "bfloat16", "B": "AVX512_CORE"}
    environment = {"variables": variables, "setup": ["module load cuda/12.4.1", "export CUBLAS_WORKSPACE_CONFIG"]}
    message = (
        "Set expandable_segments:True, CUBLAS_WORKSPACE_CONFIG; bfloat16, AVX512_CORE, cuda/12.4.1, cuDNN 9.1.0.70"
        ", ROCm 6.2.0.1"
    )
    message += "; /dev/shm is full; no access to /dev/kfd; a square root"
    assert Scrubber(params.load("smoke", {"environments": {"cpu": environment}})).message(message) == message
