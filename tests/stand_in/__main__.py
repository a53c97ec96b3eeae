"""python tests/stand_in GPUS COMMAND...: run any command on that many stand-in GPUs."""

import os
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])

import stand_in  # noqa: E402

if len(sys.argv) < 3 or not sys.argv[1].isdigit() or int(sys.argv[1]) < 1:
    sys.exit(__doc__)
if stand_in.build.obstacle():
    sys.exit(stand_in.build.obstacle())
os.execvpe(sys.argv[2], sys.argv[2:], os.environ | stand_in.environment(int(sys.argv[1])))
