"""With this folder on PYTHONPATH, every Python process has the simulated GPU or, with SIM_NULL=1, the null device."""

import os
import sys
from pathlib import Path

# Slurm shows a job only the GPUs that it asked for.
if os.environ.get("CUDA_VISIBLE_DEVICES", "" if "SLURM_JOB_ID" in os.environ else "0"):
    sys.path.append(str(Path(__file__).parents[2]))
    from rehearsal import runtime

    runtime.load()
    import torch

    torch.cuda.device_count = lambda: 1  # it would ask NVML first
    if os.environ.get("SIM_NULL") == "1":
        torch.backends.cuda.enable_cudnn_sdp(False)  # the stand-in for cuDNN has no attention, so PyTorch's own runs
    else:
        from rehearsal import simulated

        simulated.install()
