"""The `.tar.gz` files in which code and models travel."""

from __future__ import annotations

import os
import tarfile
import zlib
from pathlib import Path

from stepscope.format.errors import StepscopeError, reason
from stepscope.format.files import replacing


def pack(folder: Path, archive: Path) -> None:
    """The folder's content lies at the archive's top level."""
    archive.parent.mkdir(parents=True, exist_ok=True)
    # Weights hardly compress, and level 9 takes many times as long.
    with replacing(archive) as draft, tarfile.open(draft, "w:gz", compresslevel=1, dereference=True) as tar:
        for entry in sorted(folder.iterdir()):
            _add(tar, entry, entry.name, {folder.resolve()})


def _add(tar: tarfile.TarFile, path: Path, name: str, above: set[Path]) -> None:
    """A link becomes what it points at, which may not exist where the archive is unpacked."""
    if path.is_file():
        tar.add(path, name)
    elif path.is_dir() and path.resolve() not in above:
        tar.add(path, name, recursive=False)
        for entry in sorted(path.iterdir()):
            _add(tar, entry, f"{name}/{entry.name}", above | {path.resolve()})


def unpack(archive: Path, folder: Path, shown_as: str) -> None:
    """Nothing is unpacked if a member would lie outside `folder`. `shown_as` names the archive in errors."""
    try:
        with tarfile.open(archive) as tar:
            members = tar.getmembers()
            links = {os.path.normpath(member.name) for member in members if member.issym()}
            for member in members:
                if not _stays_inside(member, links):
                    raise StepscopeError(
                        f"{shown_as} holds {member.name!r}, which would lie outside its folder or is no plain file. "
                        "Pack it again with relative names, as in: tar -czf model.tar.gz -C FOLDER ."
                    )
                member.mode = member.mode & 0o755 | (0o700 if member.isdir() else 0o600)
                member.uid, member.gid, member.uname, member.gname = os.getuid(), os.getgid(), "", ""
            folder.mkdir(parents=True, exist_ok=True)
            # Python has the filter only from 3.11.4, hence the checks above.
            tar.extraction_filter = getattr(tarfile, "data_filter", None)
            tar.extractall(folder, members)
    except (tarfile.TarError, EOFError, zlib.error, KeyError) as error:
        raise StepscopeError(f"{shown_as} is no whole tar archive ({reason(error)}). Pack it again.") from None


def _stays_inside(member: tarfile.TarInfo, links: set[str]) -> bool:
    if member.issym():
        target = os.path.join(os.path.dirname(member.name), member.linkname)
    elif member.islnk():
        target = member.linkname
    elif member.isfile() or member.isdir():
        target = member.name
    else:
        return False
    return all(_is_plain(path, links) for path in (member.name, target))


def _is_plain(path: str, links: set[str]) -> bool:
    """Behind a link, `..` would not mean what it seems to."""
    parts = path.split("/")
    ways = [os.path.normpath("/".join(parts[:end]) or ".") for end in range(1, len(parts) + 1)]
    return not os.path.isabs(path) and not links & set(ways[:-1]) and all(w.split("/")[0] != ".." for w in ways)
