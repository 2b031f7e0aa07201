"""Run the demo: `python scripts/demo.py` takes the options of `fedjury demo`."""

import sys

from fedjury.node.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "demo")
    main()
