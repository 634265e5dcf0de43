"""``python -m lightning_dopt.status URL`` shows how a run over several sites is going. It only reads."""

import argparse
import json
import sys
from collections.abc import Sequence

from lightning_dopt._describing import size_text
from lightning_dopt._engine.sites.record import Commit, read_record
from lightning_dopt._engine.sites.store import StoreError

_HEADER = ["Site", "Rounds", "Last round", "Steps", "Samples", "Sent", "Last loss", "Late", "Missing", "Left out"]


def _row(site: str, commits: Sequence[Commit]) -> list[str]:
    own = {commit.round: commit.sites[site] for commit in commits if site in commit.sites}
    reasons = [commit.absent[site] for commit in commits if site in commit.absent]
    # Each fragment's posts cover the same steps, and one of them has got furthest.
    posts = [
        [own[commit.round] for commit in commits if commit.round in own and commit.fragment in (fragment, None)]
        for fragment in {commit.fragment for commit in commits}
    ]
    once = max(posts, key=lambda members: sum(member.steps for member in members))
    loss = own[max(own)].loss if own else None
    counts = [reasons.count("was late"), reasons.count("was missing"), sum(r.startswith("sent") for r in reasons)]
    return [
        site,
        f"{len(own)} of {len(commits)}",
        str(max(own, default="")),
        f"{sum(member.steps for member in once):,}",
        f"{sum(member.samples for member in once):,}",
        size_text(sum(member.bytes for member in own.values())),
        "" if loss is None else f"{loss:.4g}",
        *map(str, counts),
    ]


def describe(commits: Sequence[Commit]) -> str:
    if not commits:
        return "The run has begun, and no round has closed yet."
    last = commits[-1]
    lines = [f"The run {'has ended with' if last.final else 'has closed'} round {last.round}, at step {last.step:,}."]
    lines += [f"In that round, {site} {reason}." for site, reason in last.absent.items()]
    sites = sorted({site for commit in commits for site in (*commit.sites, *commit.absent)})
    rows = [_HEADER, *(_row(site, commits) for site in sites)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join([*lines, "", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m lightning_dopt.status", description=__doc__)
    parser.add_argument("url", help="the folder or URL that the sites were given")
    parser.add_argument("--storage-options", type=json.loads, metavar="JSON", help="for the fsspec file system")
    options = parser.parse_args(argv)
    try:
        print(describe(read_record(options.url.strip(), options.storage_options)[1]))
    except (FileNotFoundError, StoreError, ImportError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
