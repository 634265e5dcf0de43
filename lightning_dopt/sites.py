"""Where several jobs meet to be one run."""

import os
import re
import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any

from lightning_dopt import arguments

__all__ = ["Sites"]

NAME = r"\w(?:[\w .-]{0,62}\w)?"
"""What a site may be called. It becomes part of file names."""


def without_secrets(url: str) -> str:
    """Without a user, a password and a query."""
    return re.sub(r"(?<=://)[^/]*@", "", url).partition("?")[0] if "://" in url else url


class Sites:
    """Makes this job one site of a run. The sites share a folder or a bucket, and never connect to each other.

    Args:
        url: A folder, or an fsspec URL such as ``s3://bucket/run-7``. Each run needs its own.
        name: This site's, in letters, digits, dots, hyphens and spaces. A site that starts again keeps it.
        quorum: The fewest sites that make a round.
        grace: The seconds that a slower site has to finish its period, once another has begun the round.
        storage_options: For the fsspec file system. They are never shown or saved.

    Example::

        Trainer(strategy=DiLoCo(period=100, delay=30, sites=Sites("s3://bucket/run-7", name="paris")), max_steps=20_000)
    """

    __slots__ = ("grace", "name", "quorum", "storage_options", "url")  # so that no dump of attributes has the secrets

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        name: str,
        quorum: int = 1,
        grace: float = 10.0,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        if not isinstance(url, str | os.PathLike) or not os.fspath(url).strip():
            raise ValueError("`url` must be a folder or a URL, such as `s3://bucket/run-7`.")
        self.url = os.fspath(url).strip()
        self.name = unicodedata.normalize("NFC", str(name).strip())
        if type(name) not in (str, int) or not re.fullmatch(NAME, self.name) or ".." in self.name:
            raise ValueError(
                f"`name={name!r}` can't be a site's. Use up to 64 letters and digits, with single dots, hyphens or"
                " spaces between them."
            )
        self.quorum = arguments.count("quorum", quorum)
        self.grace = arguments.real("grace", grace, "(0, 86400]")
        if not isinstance(storage_options, Mapping | None):
            raise TypeError(f"`storage_options` must be a dict, not {type(storage_options).__name__}.")
        self.storage_options = dict(storage_options or {})

    def __repr__(self) -> str:
        return f"Sites({without_secrets(self.url)!r}, name={self.name!r}, quorum={self.quorum}, grace={self.grace})"


def _checked(name: str, value: Any) -> Sites:
    if not isinstance(value, Sites):
        raise TypeError(f"`{name}` must be a `Sites(url, name=...)`, not {type(value).__name__}.")
    return value


SitesLike = Annotated[Sites, _checked]
"""The type of a ``sites`` argument."""
