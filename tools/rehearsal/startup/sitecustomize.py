"""With this folder on PYTHONPATH, every Python process has the simulated GPU, unless a real one would be hidden."""

import os
import sys
from pathlib import Path

# Slurm shows a job only the GPUs that it asked for.
if os.environ.get("CUDA_VISIBLE_DEVICES", "" if "SLURM_JOB_ID" in os.environ else "0"):
    sys.path.append(str(Path(__file__).parents[2]))
    from rehearsal import runtime

    runtime.load()
    from rehearsal import device

    device.install()
