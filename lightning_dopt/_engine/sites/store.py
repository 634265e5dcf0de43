"""A folder or a bucket, in which a file appears whole or not at all. Calls that fail are tried again."""

import base64
import errno
import hashlib
import os
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_dopt._plain import leaves
from lightning_dopt.sites import without_secrets

T = TypeVar("T")

_SECONDS_BEFORE_NOTICE = 5


def _is_for_good(error: Exception) -> bool:
    """Whether it means a wrong URL or wrong credentials, if the store has never worked."""
    kinds = (PermissionError, FileNotFoundError, NotADirectoryError, NotImplementedError, TypeError)
    is_unsupported = getattr(error, "errno", None) in (errno.EROFS, errno.EOPNOTSUPP)
    return isinstance(error, kinds) or is_unsupported or "Credentials" in type(error).__name__


class StoreError(RuntimeError):
    """The store does not answer, or holds what it must not."""


class Closed(Exception):
    """The store was closed while a call waited to be tried again."""


class Store:
    """``patience`` is how long a call is tried. Any thread may use it.

    Attributes:
        failures: The calls that have failed so far.
        trouble: What the latest call failed with, until another succeeds.
    """

    def __init__(self, url: str | os.PathLike[str], options: Mapping[str, Any] | None, patience: float) -> None:
        url = os.fspath(url)
        self.url = without_secrets(url)
        self._secrets = [text for _, text in leaves(options or {}) if isinstance(text, str) and len(text) > 3]
        self._patience = patience
        self._has_worked = False
        self.closed = threading.Event()
        self.failures = 0
        self.trouble: str | None = None
        try:
            fresh = {"skip_instance_cache": True, "use_listings_cache": False}
            self._system, self._root = fsspec.url_to_fs(url, **{**(options or {}), **fresh})
        except ImportError as error:
            extra = " `pip install lightning-dopt[s3]` adds it." if url.startswith("s3") else ""
            raise ImportError(f"{self.url} needs a package that is missing: {error}.{extra}") from None
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self.url} is no folder or URL that fsspec can open: {self._told(error)}") from None
        self._secrets += [url] if url != self.url else []

    def _told(self, error: BaseException) -> str:
        text = f"{type(error).__name__}: {error}"
        for secret in self._secrets:
            text = text.replace(secret, "...")
        return text

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}"

    def _trying(self, call: Callable[[], T]) -> T:
        began = time.monotonic()
        has_warned = False
        while not self.closed.is_set():
            try:
                result = call()
            except Exception as error:  # each file system has errors of its own
                self.failures += 1
                self.trouble = self._told(error)
                problem = "can't be used" if _is_for_good(error) and not self._has_worked else None
            else:
                self.trouble = None
                return result
            waited = time.monotonic() - began
            if problem or waited > self._patience:
                problem = problem or f"has failed for {waited:.0f} s"
                raise StoreError(f"The store {self.url} {problem}. ({self.trouble})")
            if waited > _SECONDS_BEFORE_NOTICE and not has_warned:
                has_warned = True
                warnings.warn(f"The store {self.url} fails, and is tried again. ({self.trouble})", stacklevel=2)
            self.closed.wait(min(0.02 + waited / 4, 2))
        raise Closed

    def read(self, name: str, most: int) -> bytes | None:
        """None if it is not there. Of a file that has more than ``most`` bytes, it reads one more than that."""

        def read() -> bytes | None:
            try:
                return self._system.cat_file(self._path(name), start=0, end=most + 1)
            except FileNotFoundError:
                return None
            except OSError as error:
                if "range" in str(error).lower():  # S3 has no range within an empty file
                    return b""
                raise

        return self._trying(read)

    def list(self, folder: str) -> dict[str, int]:
        """The names in it, with their sizes."""

        def entries() -> dict[str, int]:
            with suppress(FileNotFoundError):
                if not isinstance(self._system, LocalFileSystem):
                    found = self._system.ls(self._path(folder), detail=True)
                    return {each["name"].rstrip("/").rpartition("/")[2]: each.get("size") or 0 for each in found}
                names = [name for name in os.listdir(self._path(folder)) if not name.endswith(".partial")]
                return {name: _size_of(self._path(f"{folder}/{name}")) for name in names}
            return {}

        return self._trying(entries)

    def _write(self, name: str, content: bytes, once: bool) -> None:
        path = self._path(name)
        if not isinstance(self._system, LocalFileSystem):
            options = {"mode": "create"} if once else {}
            if "s3" in self._system.protocol:  # or a writer who is cut off may leave an empty file
                digest = hashlib.md5(content, usedforsecurity=False).digest()
                options["ContentMD5"] = base64.b64encode(digest).decode()
            self._system.pipe_file(path, content, **options)
            return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        partial = f"{path}.{uuid.uuid4().hex}.partial"
        try:
            with open(partial, "wb") as file:
                file.write(content)
                file.flush()
                if content:
                    os.fsync(file.fileno())
            place = os.link if once else os.replace
            place(partial, path)
        finally:
            with suppress(FileNotFoundError):
                os.remove(partial)

    def write(self, name: str, content: bytes = b"") -> None:
        """For a name that nobody else writes."""
        self._trying(lambda: self._write(name, content, once=False))

    def create(self, name: str, content: bytes) -> bool:
        """Says whether this is what the file holds, which it does unless somebody else was first."""

        def create() -> bool:
            try:
                self._write(name, content, once=True)
            except OSError as error:  # which one the loser of a race gets depends on the store
                try:
                    return bool(self._system.cat_file(self._path(name)) == content)
                except FileNotFoundError:
                    raise error from None
            return True

        return self._trying(create)

    def remove(self, name: str) -> None:
        """If it can. What is left goes the next time."""
        with suppress(Exception):
            self._system.rm(self._path(name), recursive=True)

    def remove_partial_files(self, folder: str, before: str) -> None:
        """Those that killed writers have left, whose names come ``before`` that one."""
        if isinstance(self._system, LocalFileSystem):
            with suppress(OSError):
                for name in os.listdir(self._path(folder)):
                    if name.endswith(".partial") and name < before:
                        self.remove(f"{folder}/{name}")

    def require_creating_once(self, tries: bool) -> None:
        """All sites read the same rounds only if, of two that create a file, exactly one succeeds.

        Its kind may tell. Only if it ``tries`` does it write.
        """
        system = self._system
        refusal = ValueError(
            f"The store {self.url} can't create a file only once, which sites need to agree on a round. Use a folder on"
            " a file system with hard links, or a bucket with conditional writes, such as S3."
        )
        looks_first = type(system).pipe_file is fsspec.AbstractFileSystem.pipe_file and not system.async_impl
        is_unfit = not {"memory", "http", "https"}.isdisjoint(leaf for _, leaf in leaves(system.protocol))
        if is_unfit or (looks_first and not isinstance(system, LocalFileSystem)):
            raise refusal
        if not tries:
            return
        name = f"trial-{uuid.uuid4().hex}"
        try:
            self.create(name, b"first")
            is_once = not self.create(name, b"second") and self.read(name, 8) == b"first"
        finally:
            self.remove(name)
        if not is_once:
            raise refusal
        self._has_worked = True


def _size_of(path: str) -> int:
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return 0
