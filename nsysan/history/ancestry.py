"""Git metadata of commits, and the order that it gives a history.

CI jobs finish out of order, and a history is read where there is no repository. So each commit is
stored with its nearest ancestors, and with its date, since a shallow clone knows few ancestors.
"""

import re
import subprocess
from collections.abc import Mapping
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from typing import TypedDict

from nscommon.errors import UsageError

DIRTY_SUFFIX = "-dirty"
_MAX_ANCESTORS = 100
_HASH_LENGTH = 12


class Lineage(TypedDict):
    id: str
    time: int
    """When it was committed, in seconds since 1970."""
    ancestors: list[str]


def _run_git(*arguments: str) -> str:
    """Return git's standard output, or an empty string if git fails or is not installed."""
    try:
        process = subprocess.run(["git", *arguments], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return process.stdout.decode(errors="replace").strip()


def get_checked_out_commit() -> str:
    """Return the hash of HEAD, with `DIRTY_SUFFIX` if the working tree has changes."""
    if commit := _run_git(
        "describe", "--always", "--abbrev=64", "--exclude=*", f"--dirty={DIRTY_SUFFIX}"
    ):
        return commit
    raise UsageError(
        "--commit", "is required outside a git repository with a commit", "Pass --commit ID."
    )


def is_checked_out(commit: str) -> bool:
    """Return True if `commit` names HEAD of the repository in the current directory."""
    lineage, head = read_lineage(commit.removesuffix(DIRTY_SUFFIX)), read_lineage("HEAD")
    return lineage is not None and lineage == head


def resolve_commit_name(commit: str) -> str:
    """Resolve HEAD or a branch, which can move, to its current hash. Return any other name
    unchanged.
    """
    base = re.split(r"[~^]", commit)[0]
    reference = _run_git("rev-parse", "--verify", "--symbolic-full-name", "--end-of-options", base)
    if not reference or reference.startswith("refs/tags/"):
        return commit
    return _run_git("rev-parse", "--verify", "--end-of-options", f"{commit}^{{commit}}") or commit


def read_lineage(commit: str) -> Lineage | None:
    """Return the date and ancestors of `commit`, or None if the current repository lacks it."""
    revision = f"{commit.removesuffix(DIRTY_SUFFIX)}^{{commit}}"
    if not (
        commit_hash := _run_git("rev-parse", "--verify", "--quiet", "--end-of-options", revision)
    ):
        return None
    # The commit's own header names its parents even where a shallow clone has cut them off.
    header = _run_git("cat-file", "commit", commit_hash).partition("\n\n")[0]
    parents = re.findall(r"^parent (\w+)", header, re.MULTILINE)
    time, *revisions = _run_git(
        "rev-list", "--timestamp", f"--max-count={_MAX_ANCESTORS}", commit_hash
    ).split()
    ancestors = {name[:_HASH_LENGTH] for name in parents + revisions[::2]}
    name = commit_hash[:_HASH_LENGTH] + DIRTY_SUFFIX * commit.endswith(DIRTY_SUFFIX)
    return Lineage(id=name, time=int(time), ancestors=sorted(ancestors - {name}))


def sort_commits(commits: Mapping[str, Lineage | None]) -> list[str]:
    """Sort `commits`, given in insertion order, topologically and then by date.

    A commit without a lineage stays after those that were inserted before it.
    """
    names = {lineage["id"]: commit for commit, lineage in commits.items() if lineage}
    sorter: TopologicalSorter[str] = TopologicalSorter()
    sort_keys, latest = {}, 0
    for index, (commit, lineage) in enumerate(commits.items()):
        latest = max(latest, lineage["time"] if lineage else 0)
        sort_keys[commit] = (lineage["time"] if lineage else latest, index, commit)
        ancestors = lineage["ancestors"] if lineage else []
        sorter.add(commit, *(names[name] for name in ancestors if name in names))
    sorter.prepare()
    ready: list[tuple[int, int, str]] = []
    order = []
    while sorter.is_active():
        for commit in sorter.get_ready():
            heappush(ready, sort_keys[commit])
        order.append(heappop(ready)[2])
        sorter.done(order[-1])
    return order
