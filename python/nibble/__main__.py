"""The `nibble` command of an installed package."""

import os
import signal
import sys

from ._binding.library import built, pip_compilers


def main() -> None:
    folders = [str(path.parent) for path in pip_compilers()] + [os.getenv("LD_LIBRARY_PATH", "")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(built("nibble"), ["nibble", *sys.argv[1:]])


if __name__ == "__main__":
    main()
