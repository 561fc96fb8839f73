"""Makes a virtual environment that holds only some of this one's packages, and what they need.

    python bare_environment.py FOLDER torch pytest

The packages are links, so it takes a second and no network.
"""

import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement


def needed_by(requirement):
    distribution = metadata.distribution(requirement.name)
    yield distribution
    for each in map(Requirement, distribution.requires or ()):
        extras = ("", *requirement.extras)
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras):
            yield from needed_by(each)


def main(folder, *requirements):
    venv.create(folder, clear=True, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    found = {each.name: each for text in requirements for each in needed_by(Requirement(text))}
    for distribution in found.values():
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))


if __name__ == "__main__":
    main(*sys.argv[1:])
