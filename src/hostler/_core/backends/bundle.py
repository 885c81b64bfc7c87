"""The bundle: Hostler and the pure-Python packages that its workers need, zipped for a host that lacks them.

Each `RemoteChannel` asks for it on its own reader thread, in the launcher.
"""

from __future__ import annotations

import functools
import hashlib
import io
import threading
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

_PACKAGES = ("hostler", "cloudpickle", "pynvml", "rich")
# For a launcher on another machine. A sweep's also needs that machine's NumPy.
OF_A_SWEEP = ("optuna", "cmaes", "colorlog", "packaging", "tqdm")
OF_NOTICES = (
    *("apprise", "certifi", "charset_normalizer", "idna", "markdown"),
    *("oauthlib", "requests", "requests_oauthlib", "urllib3", "yaml"),
)
_packing = threading.Lock()  # Every host's thread asks at once, and one is to do the work.


@functools.cache
def _files(more: tuple[str, ...]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for spec in filter(None, map(find_spec, _PACKAGES + more)):
        origin = Path(str(spec.origin))
        top = origin.parent if spec.submodule_search_locations else origin
        paths = [*top.rglob("*.py"), *top.glob("*.pem")] if top.is_dir() else [top]
        files |= {str(path.relative_to(top.parent)): path for path in paths}
    return dict(sorted(files.items()))


def launchers_files(is_sweep: bool) -> dict[str, Path]:
    """Return the files that a launcher in a container needs, by their paths on `sys.path`."""
    return _files(OF_A_SWEEP if is_sweep else ())


def digest(more: tuple[str, ...] = ()) -> str:
    """Return the hash of the bundle with these packages too. A host caches it by this name, and gets it only once."""
    with _packing:
        return _digest(more)


@functools.cache
def _digest(more: tuple[str, ...]) -> str:
    content = b"".join(name.encode() + path.read_bytes() for name, path in _files(more).items())
    return hashlib.sha256(content).hexdigest()[:20]


def bundle(more: tuple[str, ...] = ()) -> bytes:
    with _packing:
        return _packed(more)


@functools.cache
def _packed(more: tuple[str, ...]) -> bytes:
    return pack(_files(more))


def pack(files: Mapping[str, Path]) -> bytes:
    import zipfile

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, path in files.items():
            archive.writestr(name, path.read_bytes())
            archive.getinfo(name).external_attr |= (path.stat().st_mode & 0o111) << 16
    return buffer.getvalue()
