"""Fails if anything that a release offered is lost or changed: check.py RELEASE_TREE TREE.

Both surfaces are read from their source trees on every run, so there is no listing that could be edited to pass.
"""

import sys
from pathlib import Path

import griffe
import surfaces


def python_breaks(release: Path, today: Path) -> list[str]:
    old, new = (
        griffe.load(
            "couloir", search_paths=[tree / "ffi-shell/python/src"], allow_inspection=False, resolve_aliases=True
        )
        for tree in (release, today)
    )
    return [breakage.explain() for breakage in griffe.find_breaking_changes(old, new)]


def main(release: Path, today: Path) -> int:
    breaks = [f"Python: {reason}" for reason in python_breaks(release, today)]
    for name, read in surfaces.ALL.items():
        offered = read(release)
        if not offered:
            raise RuntimeError(f"found nothing of the release's {name}")
        lost = sorted(offered - read(today))
        print(f"{name}: {len(offered) - len(lost)} of {len(offered)} facts still hold")
        breaks += [f"{name}: {fact}" for fact in lost]
    for reason in breaks:
        print("lost or changed:", reason)
    return 1 if breaks else 0


if __name__ == "__main__":
    sys.exit(main(*(Path(tree).resolve() for tree in sys.argv[1:])))
