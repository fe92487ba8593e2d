"""Fetching a dataset with Kaggle's own client, once."""

import contextlib
import io
import re
import sys
import time
from pathlib import Path
from typing import Any

from segbench_lib._errors import InputError, RunError
from segbench_lib.data._archive import DamagedArchive, unpack
from segbench_lib.data._folders import built_once

ATTEMPTS = 5
_MAX_PAUSE_S = 120
_CREDENTIALS = (
    "Create a token at https://www.kaggle.com/settings and put it in KAGGLE_API_TOKEN or ~/.kaggle/access_token "
    "(KAGGLE_USERNAME with KAGGLE_KEY, or ~/.kaggle/kaggle.json, also work)."
)


def fetch(reference: str, downloads: Path) -> Path:
    """The unpacked folder of `owner/slug` or `owner/slug/version`."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(/\d+)?", reference, re.ASCII):
        raise InputError(f"'kaggle:{reference}' is not of the form kaggle:owner/slug.")
    home = downloads / reference.replace("/", "--")
    archive = home / f"{reference.split('/')[1]}.zip"
    whole = home / "downloaded"  # the client leaves a cut transfer under the zip's final name

    def build(folder: Path) -> None:
        if not (whole.exists() and archive.exists()):
            _download(reference, home)
            whole.touch()
        try:
            unpack(archive, folder)
        except DamagedArchive:
            whole.unlink()
            archive.unlink()
            raise RunError(f"What Kaggle sent for {reference} is not a whole zip. Run the command again.") from None

    folder = built_once(home / "files", build)
    (home / ".segbench").touch()
    return folder


def _download(reference: str, home: Path) -> None:
    import requests

    by_hand = (
        f"Or download the zip from https://www.kaggle.com/datasets/{reference} in a browser, "
        "and give it as DATA=/path/to/archive.zip."
    )
    for attempt in range(1, ATTEMPTS + 1):
        pause_s, signed_in = 2.0**attempt, False
        try:
            api, signed_in = _client()
            api.dataset_download_files(reference, str(home), quiet=False)
            return
        except requests.HTTPError as error:
            status = error.response.status_code if error.response is not None else 0
            if status != 429 and status < 500:
                raise InputError(f"{_refusal(reference, status, signed_in)}\n{by_hand}") from None
            if attempt == ATTEMPTS:
                raise RunError(f"Kaggle answered {status} {ATTEMPTS} times. Try again later.\n{by_hand}") from None
            asked = error.response.headers.get("Retry-After", "") if error.response is not None else ""
            pause_s = min(float(asked), _MAX_PAUSE_S) if asked.isdecimal() else pause_s
            print(f"Kaggle answered {status}. Trying again in {pause_s:.0f} s.", file=sys.stderr)
        except (requests.RequestException, ValueError) as error:  # ValueError: the client's size check
            if attempt > 1:
                raise InputError(
                    f"Cannot reach Kaggle, or the transfer keeps breaking ({type(error).__name__}). Check the "
                    "network and HTTPS_PROXY; compute nodes often have no internet. The same command resumes the "
                    f"download.\n{by_hand}"
                ) from None
        time.sleep(pause_s)


def _client() -> tuple[Any, bool]:
    """A client, and whether it found credentials. Public datasets may be served without any."""
    with contextlib.redirect_stdout(io.StringIO()):  # it prints a page of help, on import too
        from kaggle.api.kaggle_api_extended import KaggleApi

        api = KaggleApi()
        try:
            api.authenticate()
        except SystemExit:
            return api, False
    return api, True


def _refusal(reference: str, status: int, signed_in: bool) -> str:
    if status == 404:
        return f"Kaggle has no dataset {reference} (404). Check the spelling; it may be private or withdrawn."
    if status in (401, 403) and not signed_in:
        return f"Kaggle refused {reference} ({status}), and no working credentials were found. {_CREDENTIALS}"
    if status == 401:
        return f"Kaggle rejected your credentials (401). {_CREDENTIALS}"
    if status == 403:
        return f"Your Kaggle account may not read {reference} (403). Accept its terms on its page, or ask its owner."
    return f"Kaggle answered {status} for {reference}."
