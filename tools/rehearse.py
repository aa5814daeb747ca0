"""Run a command on the simulated GPU or on the null device, or count one rank's step on the null device.

    python tools/rehearse.py run ucl-dist train -c quickstart -c debug --procs 2
    python tools/rehearse.py run pytest -m gpu
    python tools/rehearse.py null python my_script.py
    python tools/rehearse.py count --ranks 4 --rank 3 imagenet100_seq data.root=IMAGES

SIM_GIB (80), SIM_SM (90) and SIM_DRIVER (as in 12040) set the memory, the compute capability and the driver's
CUDA version. With SIM_TRITON=1 the simulated GPU makes its views by Triton's interpreter.
"""

import argparse
import os
import sys
from pathlib import Path

from rehearsal import runtime

TOOLS = Path(__file__).absolute().parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["run", "null", "count"])
    parser.add_argument("words", nargs=argparse.REMAINDER, help="a command, or see `count --help`")
    options = parser.parse_args()
    if not options.words:
        parser.error("name a command to run, or a config to count")
    runtime.build()  # here, since Python only warns of what fails at its start
    folders = [TOOLS / "rehearsal" / "startup", os.environ.get("PYTHONPATH"), TOOLS.parent]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, folders)))
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ["SIM_NULL"] = str(int(options.mode != "run"))
    command = options.words
    if options.mode == "count":
        command = [sys.executable, "-m", "rehearsal.count", *options.words]
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
