"""Unpacking a zip, within limits and within its folder."""

import shutil
import stat
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from tqdm import tqdm

from segbench_lib._errors import InputError
from segbench_lib.data._folders import require_space

MAX_MEMBERS = 1_000_000
MAX_UNPACKED_BYTES = 500 * 2**30
MAX_RATIO = 200  # unpacked over packed size, for archives that unpack to more than 1 GiB


def unpack(archive: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(archive) as zipped:
            members = [(member, _path_of(archive, member)) for member in zipped.infolist()]
            size = sum(member.file_size for member, _ in members)
            limit = min(MAX_UNPACKED_BYTES, max(2**30, MAX_RATIO * archive.stat().st_size))
            if len(members) > MAX_MEMBERS or size > limit:
                raise InputError(
                    f"{archive} unpacks to {len(members):,} files and {size / 2**30:.1f} GiB. The limits are "
                    f"{MAX_MEMBERS:,} files, {MAX_UNPACKED_BYTES // 2**30} GiB and {MAX_RATIO} times the zip's size. "
                    "If it is sound, unpack it yourself and give the folder."
                )
            require_space(folder, size, f"Unpacking {archive.name}")
            for member, path in tqdm(members, desc="Unpacking", unit="file", leave=False, delay=1):
                if not member.filename.endswith(("/", "\\")):
                    (folder / path).parent.mkdir(parents=True, exist_ok=True)
                    with zipped.open(member) as packed, (folder / path).open("xb") as file:
                        shutil.copyfileobj(packed, file)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise DamagedArchive(f"{archive} is truncated or is not a zip ({error}). Download it again.") from None
    except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        raise InputError(f"{archive} holds {Path(error.filename).name} twice. Unpack it yourself.") from None
    except (RuntimeError, NotImplementedError) as error:  # a password, or Windows' Deflate64
        raise InputError(f"Cannot unpack {archive} ({error}). Unpack it yourself and give the folder.") from None


class DamagedArchive(InputError):
    pass


def _path_of(archive: Path, member: zipfile.ZipInfo) -> PurePosixPath:
    name = member.filename
    if not member.flag_bits & 0x800:  # macOS writes UTF-8 names without saying so
        try:
            name = name.encode("cp437").decode()
        except UnicodeError:
            name = member.filename
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or stat.S_ISLNK(member.external_attr >> 16):
        raise InputError(
            f"{archive} holds '{name}', a link or a path that leads out of its folder. Nothing was unpacked."
        )
    return path
