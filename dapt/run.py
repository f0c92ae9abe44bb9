"""`accelerate launch dapt/run.py RECIPE [key=value …]`"""

import sys
from pathlib import Path

if __name__ == "__main__":
    if not __package__:  # Run as a file, Python searches dapt/ rather than its parent.
        sys.path[0] = str(Path(__file__).resolve().parents[1])
    from dapt.cli import main

    main(["train", *sys.argv[1:]])
