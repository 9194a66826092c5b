"""Packs a folder of stored arrays, and unpacks it elsewhere as if it had been written there.

Records hold absolute paths, hashes of texts with such paths, and the names of hosts and processes. The
archive has placeholders for them all. Fingerprints hold modification times, which it keeps to the nanosecond.
"""

import io
import json
import os
import socket
import subprocess
import tarfile
from pathlib import Path

import xxhash

ARCHIVE = Path(__file__).with_name("outputs.tar.xz")
MANIFEST = "manifest.json"

_ROOT = "<root>"
_HOLDER = {"host": "<host>", "pids": "<pids>", "pid": "<pid>"}
_TIME = "DCGEMM.mtime_ns"  # tarfile rounds a member's own time to a float


def files_in(folder):
    """Return the bytes and the modification time of each file below a folder, and None for each folder."""
    return {
        path.relative_to(folder).as_posix(): (path.read_bytes(), path.stat().st_mtime_ns)
        if path.is_file()
        else None
        for path in sorted(folder.rglob("*"))
    }


def pack(files, root, hashed, states):
    """Write the archive of `files`, which lay in `root`. `hashed` are the texts whose hashes cover a path."""
    manifest = json.dumps({"hashed": hashed, "states": states}, indent=1).encode()
    relocate = _relocation(str(root), _ROOT, hashed, _HOLDER)
    with tarfile.open(ARCHIVE, "w:xz", preset=8) as archive:
        for name, file in ({MANIFEST: (manifest, 0)} | files).items():
            member, data = tarfile.TarInfo(name), relocate(name, file[0]) if file else b""
            if file:
                member.size, member.pax_headers = len(data), {_TIME: str(file[1])}
            else:
                member.type, member.mode = tarfile.DIRTYPE, 0o755
            assert os.fsencode(root) not in data, name
            archive.addfile(member, io.BytesIO(data))


def unpack(root):
    """Restore the archive in `root`. Return what the release made of each stored state, by its name."""
    with tarfile.open(ARCHIVE) as archive:
        hashed = json.load(archive.extractfile(archive.next()))["hashed"]
        relocate = _relocation(_ROOT, json.dumps(str(root.resolve()))[1:-1], hashed, _dead_process())
        for member in archive:
            path = root / member.name
            if member.isdir():
                path.mkdir()
            else:
                path.write_bytes(relocate(member.name, archive.extractfile(member).read()))
                os.utime(path, ns=(int(member.pax_headers[_TIME]),) * 2)
    return json.loads((root / MANIFEST).read_text())["states"]


def _relocation(old, new, hashed, holder):
    """Return a function that rewrites a file for another root folder, and a lease for another holder."""
    replacements = {old: new}

    def moved(text):
        for before, after in replacements.items():
            text = text.replace(before, after)
        return text

    for text in hashed:
        replacements[xxhash.xxh3_128_hexdigest(text.encode())] = xxhash.xxh3_128_hexdigest(
            moved(text).encode()
        )

    def relocate(name, data):
        if Path(name).parent.name == "lease" and Path(name).name.isdecimal():
            return json.dumps(json.loads(data) | holder).encode()
        return moved(data.decode()).encode() if name.endswith((".json", ".zattrs")) else data

    return relocate


def _dead_process():
    """Describe a process of this host that has ended, as a lease does. Nobody need wait for such a lease."""
    with subprocess.Popen(["true"]) as process:
        pass
    boot = Path("/proc/sys/kernel/random/boot_id")
    pids = boot.read_text().strip() + os.readlink("/proc/self/ns/pid") if boot.exists() else ""
    return {"host": socket.gethostname(), "pids": pids, "pid": process.pid}
