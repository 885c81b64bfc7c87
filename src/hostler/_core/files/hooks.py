"""Replace Python's functions that take a path with ones that go through the run's view.

An audit hook would not do: it cannot change a path, and it sees no `stat`. The replacements are made before any
library is imported, since libraries keep references to such functions, and do nothing until `activate`.
"""

from __future__ import annotations

import _io
import builtins
import errno
import io
import os
import stat
import sys
from _thread import _local
from _weakref import ref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

from hostler._core.files.paths import is_device
from hostler._core.files.process import Place, ProcessFiles
from hostler._core.files.view import VoidAttempt, Writing

if TYPE_CHECKING:
    from hostler._core.protocol.specs import FilesSpec

T = TypeVar("T")

_READ_MODES = frozenset({"r", "rb", "rt"})
_PATH_MODULES = ("genericpath", "posixpath", "pathlib")
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class _Thread(_local):
    is_busy = False  # It is in the view's own code, which needs the system's functions as they are.


class Observer(Protocol):
    """What is told of each change to a file, and can hide files. It gets paths as the code spells them."""

    is_returning: bool  # Only then does it hide any.

    def before_change(self, file: Any, how: str, source: Any = None) -> None: ...

    def after_opening(self, opened: Any, file: Any, mode: str) -> None: ...

    def before_program(self) -> None: ...

    def hides(self, file: Any) -> bool: ...

    def has_made(self, folder: Any) -> bool: ...


files: ProcessFiles | None = None
observer: Observer | None = None
# These are told of each path that the code reads, and of each that it replaces, as it spells them.
on_read: Callable[[str], None] | None = None
on_replace: Callable[[str], None] | None = None
on_change: Callable[[str, str], None] | None = None  # Also how: as `Writing` says, or "move" or "remove".
on_open: Callable[[Any, str], None] | None = None  # With each file that it has opened for writing, and its path.
# The latest paths that the code has opened for reading, and those that it has missed, with the source that looked.
requests: deque[tuple[str, str | None]] = deque(maxlen=10_000)
outputs: dict[int, tuple[ref[Any], str]] = {}  # The files that it has opened for writing, by their descriptors.
_thread = _Thread()
_usual: dict[str, Any] = {}


class Replacement(staticmethod):  # type: ignore[type-arg]
    """A function that, like a built-in one, does not become a method in a class, and is pickled by its name."""

    def __reduce__(self) -> str:
        return str(self.__name__)


def prepare() -> None:
    """Make the replacements. A template calls this before it imports anything."""
    if _usual:
        return
    new: dict[int, Replacement] = {}
    for module, name, function in _REPLACEMENTS:
        usual = _usual[f"{module.__name__}.{name}"] = getattr(module, name)
        replacement = new[id(usual)] = Replacement(function(usual))
        vars(replacement).update(__name__=name, __qualname__=name, __module__=module.__name__, __doc__=usual.__doc__)
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if usual in supported:
                supported.add(replacement)
    holders: list[Any] = [builtins, io, _io, os, *map(sys.modules.get, ("tokenize", "tarfile", "bz2", "pathlib"))]
    holders += [getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)]  # Python 3.10.
    holders += [getattr(sys.modules.get("glob"), "_StringGlobber", None)]  # Python 3.13.
    for holder in filter(None, holders):
        for name, value in list(vars(holder).items()):
            if found := new.get(id(value.__func__ if type(value) is staticmethod else value)):
                setattr(holder, name, found)


def activate(spec: FilesSpec) -> ProcessFiles:
    global files
    prepare()
    files = unhooked(ProcessFiles, spec)
    return files


def unhooked(function: Callable[..., T], *arguments: Any) -> T:
    """Call Hostler's own code with the system's functions as they are."""
    was_busy, _thread.is_busy = _thread.is_busy, True
    try:
        return function(*arguments)
    except VoidAttempt as error:
        _end_attempt(str(error))
    finally:
        _thread.is_busy = was_busy


def _end_attempt(message: str) -> NoReturn:
    """Exit at once. An exception could be caught, and the code would go on without the file."""
    with suppress(Exception):
        sys.stdout.flush()
    os.write(2, f"hostler: {message}\n".encode(errors="replace"))
    os._exit(1)


def text_of(file: Any) -> str | None:
    """Return the path as text, or None if the view has nothing to say about it."""
    if files is None or _thread.is_busy:
        return None
    if type(file) is not str:
        if not isinstance(file, str | bytes | os.PathLike):
            return None
        file = os.fsdecode(file)
    if not file or "\0" in file or is_device(file):
        return None
    if file.startswith(files.view.live.prefixes) and not file.startswith(files.view.not_live) and "/.." not in file:
        return None
    return str(file)


def through_view(file: Any, ask: Callable[[ProcessFiles, Place], str], follow: bool = True) -> Any:
    """Return the path to give the system in place of one that the code has named, or else that one itself."""
    if (path := text_of(file)) is None:
        return file

    def find(files: ProcessFiles) -> Any:
        try:
            place = files.place(path, follow)
        except OSError:  # The working folder is gone.
            return file
        actual = ask(files, place)
        files.check_generation()
        return file if files.is_as_given(place, actual) else actual

    try:
        return unhooked(find, files)
    except OSError as error:
        error.filename = os.fspath(file)
        raise


def _is_the_codes(file: Any) -> bool:
    return not _thread.is_busy and isinstance(file, str | bytes | os.PathLike)


def _tell(listener: Callable[[str], None] | None, file: Any) -> None:
    if listener and _is_the_codes(file):
        unhooked(listener, os.fsdecode(file))


def _announce(file: Any, how: str, source: Any = None) -> None:
    if observer and _is_the_codes(file):
        observer.before_change(file, how, source)
    if on_change and _is_the_codes(file):
        unhooked(on_change, os.fsdecode(file), how)


def _check_hidden(file: Any) -> None:
    if observer and observer.is_returning and _is_the_codes(file) and observer.hides(file):
        raise _error(errno.ENOENT, file)


def open_unobserved(path: str, flags: int) -> int:
    """Open a file for writing through the view, without telling the observer."""
    return int(
        _usual["os.open"](
            through_view(
                path, lambda files, place: files.for_writing(place, "append" if flags & os.O_APPEND else "update")
            ),
            flags,
            0o666,
        )
    )


def for_reading(file: Any) -> Any:
    _tell(on_read, file)
    _check_hidden(file)
    if (path := text_of(file)) is None:
        return file
    requests.append((path, None))
    folder, _, name = path.rpartition("/")
    if files and (names := files.shortcuts.get(folder)) is not None and name not in names:
        return file
    return through_view(file, lambda files, place: files.for_reading(place, path))


def for_looking(file: Any, follow: bool = True) -> Any:
    _check_hidden(file)
    if (path := text_of(file)) is None:
        return file
    folder, _, name = path.rpartition("/")
    if (
        files
        and (names := files.shortcuts_for_looking.get(folder)) is not None
        and name not in names
        and name.strip(".")
    ):
        return file
    return through_view(file, lambda files, place: files.for_looking(place, path), follow)


def for_writing(file: Any, how: Writing, follow: bool = True) -> Any:
    def ask(files: ProcessFiles, place: Place) -> str:
        _note_if_temporary(files, place)
        actual = place.in_copy or files.view.without_sightings(files.view.find, place.path) or ""
        if os.path.exists(actual) and not os.path.isfile(actual):
            return actual  # A pipe, or a folder, on which the call fails.
        return files.for_writing(place, how)

    if how != "append":
        _tell(on_replace, file)
    _announce(file, how)
    return through_view(file, ask, follow)


def for_entering(folder: Any) -> Any:
    return through_view(folder, lambda files, place: place.in_copy or files.view.for_entering(place.path))


def _for_creating(file: Any) -> Any:
    """Return the path to open for a file that must not exist yet."""
    if (path := text_of(file)) is not None:
        requests.append((path, None))
        if os.path.lexists(file):
            raise _error(errno.EEXIST, file)
    return for_writing(file, "replace")


def _error(code: int, path: Any) -> OSError:
    """Return the error that the system would raise if it saw the files as the run does."""
    return OSError(code, os.strerror(code), os.fspath(path))


def _is_folder(path: Any) -> bool:
    return stat.S_ISDIR(os.lstat(path).st_mode)


def _note_if_temporary(files: ProcessFiles, place: Place) -> None:
    """Leave alone what `tempfile` makes in its own folder, since such a path is often given to native code."""
    folder = getattr(sys.modules.get("tempfile"), "tempdir", None)
    frame: Any = sys._getframe()
    while frame and frame.f_globals is globals():
        frame = frame.f_back
    if frame and frame.f_globals.get("__name__") == "tempfile" and folder in (None, place.given.rpartition("/")[0]):
        files.view.note_temporary(place.path)


def _note_missed(file: Any) -> None:
    if (path := text_of(file)) is None:
        return
    frame: Any = sys._getframe(1).f_back
    while frame and (module := str(frame.f_globals.get("__name__"))).startswith(_PATH_MODULES):
        frame = frame.f_back
    if frame and not module.startswith("hostler."):
        requests.append((path, frame.f_code.co_filename))


def _call(usual: Callable[..., T], file: Any, actual: Any, *arguments: Any, **keywords: Any) -> T:
    """Call a function on the actual path, and have its errors name the one that the code gave."""
    try:
        return usual(actual, *arguments, **keywords)
    except OSError as error:
        if actual is not file and error.filename == actual:
            error.filename = os.fspath(file)
        raise


# Each function below gets one of the system's, and returns its replacement.


def _open(usual: Callable[..., Any]) -> Callable[..., Any]:
    def open(file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
        is_watched = on_read or (observer and observer.is_returning)
        if type(file) is str and mode in _READ_MODES and files and not is_watched:  # A data loader's way is short.
            folder, _, name = file.rpartition("/")
            if (names := files.shortcuts.get(folder)) is not None and name not in names:
                requests.append((file, None))
                return usual(file, mode, *arguments, **keywords)
        if has_opener := keywords.get("opener") or len(arguments) > 5 or not isinstance(mode, str):
            actual = file  # An opener comes here by `os.open`.
        elif "x" in mode:
            actual = _for_creating(file)
        elif "w" in mode or "a" in mode or "+" in mode:
            actual = for_writing(file, "replace" if "w" in mode else "append" if "a" in mode else "update")
        else:
            actual = for_reading(file)
        if actual is not file:  # With an opener, the file keeps the name that the code gave.
            keywords["opener"] = lambda _, flags: _call(_usual["os.open"], file, actual, flags, 0o666)
        opened = usual(file, mode, *arguments, **keywords)
        if not has_opener and _is_the_codes(file) and opened.writable():
            outputs[opened.fileno()] = ref(opened), (path := os.path.abspath(os.fsdecode(file)))
            if observer:
                observer.after_opening(opened, file, mode)
            if on_open:
                on_open(opened, path)
        return opened

    return open


def _open_code(usual: Callable[..., Any]) -> Callable[..., Any]:
    return lambda path: _call(usual, path, for_looking(path))


def _open_descriptor(usual: Callable[..., int]) -> Callable[..., int]:
    def open(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        if dir_fd is not None:
            actual = path
        elif not flags & _WRITE_FLAGS:
            actual = for_reading(path)
        elif flags & os.O_DIRECTORY:  # It makes a file without a name.
            actual = for_looking(path)
        elif flags & os.O_EXCL:
            actual = _for_creating(path)
        else:
            actual = for_writing(
                path, "replace" if flags & os.O_TRUNC else "append" if flags & os.O_APPEND else "update"
            )
        descriptor = _call(usual, path, actual, flags, mode, dir_fd=dir_fd)
        if observer and flags & _WRITE_FLAGS and dir_fd is None and _is_the_codes(path):
            observer.after_opening(descriptor, path, "ab" if flags & os.O_APPEND else "wb")
        return descriptor

    return open


def _looking(follows: bool) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def replace(usual: Callable[..., Any]) -> Callable[..., Any]:
        def look(path: Any, *arguments: Any, **keywords: Any) -> Any:
            if files is None or _thread.is_busy or keywords.get("dir_fd") is not None:
                return usual(path, *arguments, **keywords)
            if type(path) is str and path in files.above_libraries:
                return usual(path, *arguments, **keywords)
            try:
                actual = for_looking(path, follows and keywords.get("follow_symlinks", True))
                return _call(usual, path, actual, *arguments, **keywords)
            except FileNotFoundError:
                _note_missed(path)
                raise

        return look

    return replace


def _access(usual: Callable[..., bool]) -> Callable[..., bool]:
    look = _looking(True)(usual)

    def access(path: Any, *arguments: Any, **keywords: Any) -> bool:
        try:
            return bool(look(path, *arguments, **keywords))
        except OSError:
            return False

    return access


def _changing(usual: Callable[..., Any]) -> Callable[..., Any]:
    """For a change of a file's mode, times or length."""

    def change(path: Any, *arguments: Any, **keywords: Any) -> Any:
        follow = keywords.get("follow_symlinks", True)
        actual = path if keywords.get("dir_fd") is not None else for_looking(path, follow)
        if usual.__name__ == "truncate" and text_of(path) is None:
            _announce(path, "update")
        is_frozen = files and actual is not path and actual.startswith(files.view.spec["snapshot"])
        if (is_frozen or usual.__name__ == "truncate") and keywords.get("dir_fd") is None:
            actual = for_writing(path, "update", follow)
        return _call(usual, path, actual, *arguments, **keywords)

    return change


def _listed(path: Any) -> tuple[Any, list[str] | None]:
    """Return the folder to list, and its names if they differ from the system's."""
    names: list[list[str] | None] = [None]

    def ask(files: ProcessFiles, place: Place) -> str:
        names[0] = files.names_in(place)
        return files.for_looking(place)

    folder = "." if path is None else path
    is_unviewed = isinstance(folder, str | os.PathLike) and not _thread.is_busy and text_of(folder) is None
    if files and is_unviewed and (text := os.fsdecode(folder)).startswith(files.view.spec["own_folder"]):
        return folder, unhooked(files.without_copies, text, None)
    _check_hidden(folder)
    actual = through_view(folder, ask)
    if observer and observer.is_returning and isinstance(folder, str | os.PathLike) and not _thread.is_busy:
        every = _call(_usual["os.listdir"], folder, actual) if names[0] is None else names[0]
        shown = [name for name in every if not observer.hides(os.path.join(folder, name))]
        return actual, shown if len(shown) < len(every) else names[0]
    return actual, names[0]


def _listdir(usual: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    def listdir(path: Any = None) -> list[Any]:
        actual, names = _listed(path)
        if names is None and (path is None or actual is path):
            return usual(path)
        names = _call(usual, path, actual) if names is None else names
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    return listdir


def _scandir(usual: Callable[..., Any]) -> Callable[..., Any]:
    def scandir(path: Any = None) -> Any:
        actual, names = _listed(path)
        folder = "." if path is None else path
        if names is None and actual == folder and not (files and files.view.spec["copy"] and text_of(folder)):
            return usual(path)
        real = {}
        if actual == folder:
            with usual(path) as entries:
                real = {entry.name: entry for entry in entries if not entry.is_symlink()}
            if files and files.view.record.own_copies:
                own = set(map(os.path.basename, files.view.record.own_copies))
                real = {name: entry for name, entry in real.items() if os.fsdecode(name) not in own}
        every: list[Any] = _call(_usual["os.listdir"], folder, actual) if names is None else names
        every = list(map(os.fsencode, every)) if isinstance(path, bytes) else every
        return _Entries([real.get(name) or _Entry(os.fspath(folder), name) for name in every])

    return scandir


class _Entries:
    """What `os.scandir` returns for a folder that the run sees otherwise than the system."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


class _Entry:
    """An `os.DirEntry` for a name that the real folder lacks."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def _is(self, test: Callable[[int], bool], follow: bool) -> bool:
        try:
            return test(self.stat(follow_symlinks=follow).st_mode)
        except FileNotFoundError:
            return False


def _mkdir(usual: Callable[..., None]) -> Callable[..., None]:
    def mkdir(path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        def make(files: ProcessFiles, place: Place) -> str:
            _note_if_temporary(files, place)
            files.make_folder(place, mode)
            return ""

        if observer and dir_fd is None and _is_the_codes(path):
            if observer.has_made(path):
                return
            observer.before_change(path, "folder")
        if dir_fd is not None or through_view(path, make, follow=False) is path:
            usual(path, mode, dir_fd=dir_fd)

    return mkdir


def removing(usual: Callable[..., None]) -> Callable[..., None]:
    """For `os.unlink`, `os.rmdir` and `shutil.rmtree`."""

    def remove(path: Any, *arguments: Any, **keywords: Any) -> None:
        def act(files: ProcessFiles, place: Place) -> str:
            actual = place.in_copy or files.view.for_removing(place.path)
            if actual:
                usual(path if files.is_as_given(place, actual) else actual, *arguments, **keywords)
            files.view.note_moved(None if place.in_copy else place.path, None)
            files.mend_link(place.path)
            return ""

        if (observer or on_change) and keywords.get("dir_fd") is None and _is_the_codes(path) and os.path.lexists(path):
            _announce(path, "remove")
        is_hidden = observer and observer.is_returning and _is_the_codes(path) and observer.hides(path)
        if keywords.get("dir_fd") is not None or (text_of(path) is None and not is_hidden):
            return usual(path, *arguments, **keywords)
        if not os.path.lexists(path):
            # The function knows how to report that, or to pass over it. It must not find what the run does not see.
            return unhooked(lambda: _call(usual, path, f"/nonexistent/{os.fsdecode(path)}", *arguments, **keywords))
        if _is_folder(path) == (usual.__name__ in ("unlink", "remove")):  # The call fails.
            return unhooked(lambda actual: _call(usual, path, actual, *arguments, **keywords), for_looking(path, False))
        if usual.__name__ == "rmdir" and os.listdir(path):
            raise _error(errno.ENOTEMPTY, path)
        through_view(path, act, follow=False)
        return None

    return remove


def _renaming(usual: Callable[..., None]) -> Callable[..., None]:
    """For `os.rename`, `os.replace`, `os.link` and `os.symlink`."""

    def rename(src: Any, dst: Any, *arguments: Any, **keywords: Any) -> None:
        if files is None or _thread.is_busy or any(name.endswith("dir_fd") and keywords[name] for name in keywords):
            return usual(src, dst, *arguments, **keywords)
        _tell(on_replace, dst)
        if usual.__name__ in ("rename", "replace"):
            _check_hidden(src)
            _announce(src, "move")
            _announce(dst, "replace", src)
        else:
            _announce(dst, "replace")
        places: list[str | None] = [None, None]

        def source(files: ProcessFiles, place: Place) -> str:
            places[0] = None if place.in_copy else place.path
            return place.in_copy or files.view.for_moving(place.path)

        def destination(files: ProcessFiles, place: Place) -> str:
            places[1] = None if place.in_copy else place.path
            return files.for_renaming_to(place)

        if usual.__name__ in ("link", "symlink"):
            if text_of(dst) is not None and os.path.lexists(dst):
                raise _error(errno.EEXIST, dst)
            old = src if usual.__name__ == "symlink" else through_view(src, _for_linking)
        else:
            if files.view.spec["mode"] != "run" and os.path.lexists(dst):
                if os.path.samestat(os.lstat(src), os.lstat(dst)):
                    return None
                if _is_folder(src) != _is_folder(dst):
                    raise _error(errno.EISDIR if _is_folder(dst) else errno.ENOTDIR, dst)
                if _is_folder(dst) and os.listdir(dst):
                    raise _error(errno.ENOTEMPTY, dst)
            old = through_view(src, source, follow=False)
        usual(old, through_view(dst, destination, follow=False), *arguments, **keywords)
        for path in filter(None, places):
            unhooked(files.mend_link, path)
        return unhooked(files.view.note_moved, *places)

    return rename


def _for_linking(files: ProcessFiles, place: Place) -> str:
    if (actual := files.for_looking(place)).startswith(files.view.spec["snapshot"] + "/") and actual != place.path:
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))  # A write to the link would change other runs' code.
    return actual


def _chdir(usual: Callable[..., None]) -> Callable[..., None]:
    def chdir(path: Any) -> None:
        _call(usual, path, for_entering(path))
        if files:
            files.forget_shortcuts()

    return chdir


_REPLACEMENTS: list[tuple[Any, str, Callable[[Any], Any]]] = [
    (io, "open", _open),
    (io, "open_code", _open_code),
    (os, "open", _open_descriptor),
    (os, "stat", _looking(True)),
    (os, "access", _access),
    (os, "listdir", _listdir),
    (os, "scandir", _scandir),
    (os, "mkdir", _mkdir),
    *((os, name, _chdir) for name in ("chdir", "fchdir")),
    *((os, name, _looking(False)) for name in ("lstat", "readlink")),
    *((os, name, _looking(True)) for name in ("listxattr", "getxattr") if hasattr(os, name)),
    *((os, name, _changing) for name in ("chmod", "utime", "truncate", "setxattr") if hasattr(os, name)),
    *((os, name, removing) for name in ("unlink", "remove", "rmdir")),
    *((os, name, _renaming) for name in ("rename", "replace", "link", "symlink")),
]
