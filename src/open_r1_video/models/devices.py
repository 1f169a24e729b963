"""The device that a command runs on, and how much memory it has free and has used."""

import os
import resource
import subprocess

import psutil
import torch

from open_r1_video.errors import UserError, one_line

_OLDEST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA
_OTHER_BUILD = "TORCH_INDEX=cu126 bash scripts/setup.sh"


def choose_device(use_cpu: bool = False) -> torch.device:
    """The accelerator, or else the CPU. A job that was given GPUs must not spend its hours on the CPU unasked."""
    device = None if use_cpu else torch.accelerator.current_accelerator(check_available=True)
    if device is None and not use_cpu and (allocation := gpu_allocation()):
        raise UserError(
            f"{allocation} gives this job GPUs, but torch cannot use them: {why_no_gpu(driver_version())}. "
            "To run on the CPU, give --use_cpu true"
        )
    return device or torch.device("cpu")


def gpu_allocation() -> str | None:
    """The variable that gives this process GPUs, with its value. CUDA_VISIBLE_DEVICES can also hide SLURM's."""
    # DeepSpeed's launcher, which sets CROSS_RANK, numbers its ranks in that variable even on a machine without GPUs.
    only_numbers_ranks = "CROSS_RANK" in os.environ and not driver_version()
    is_given = "CUDA_VISIBLE_DEVICES" in os.environ and not only_numbers_ranks
    name = "CUDA_VISIBLE_DEVICES" if is_given else "SLURM_GPUS_ON_NODE"
    none = ("", "-1", "nodevfiles", "none", "void") if name == "CUDA_VISIBLE_DEVICES" else ("", "0")
    value = os.environ.get(name, "").strip()
    return None if value.lower() in none else f"{name}={value}"


def driver_version() -> str:
    """Empty where no NVIDIA driver answers."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return ""


def why_no_gpu(driver: str) -> str:
    """The likely reason why torch sees no GPU, and what to do about it."""
    cuda = torch.version.cuda
    if not cuda:
        return f"torch {torch.__version__} was built without CUDA; install another build, as with {_OTHER_BUILD}"
    if not driver:
        return "no NVIDIA driver answers nvidia-smi; the node may be faulty, or a container may lack --nv or --gpus"
    needed, major = _OLDEST_DRIVER.get(int(cuda.partition(".")[0]), 0), driver.partition(".")[0]
    if major.isdecimal() and int(major) < needed:
        return (
            f"torch {torch.__version__} was built for CUDA {cuda}, which needs driver {needed}, and this node has "
            f"{driver}; install a build for an older CUDA, as with {_OTHER_BUILD}"
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"with driver {driver}, CUDA says: {one_line(error)}"
    return f"driver {driver} is new enough, so check that those devices exist on this node"


def describe(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type.upper()
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name} with {gpu.total_memory / 2**30:.0f} GiB"


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate."""
    if device.type == "cpu":
        return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    backend = torch.get_device_module(device)
    return backend.mem_get_info(device)[0] + backend.memory_reserved(device) - backend.memory_allocated(device)


def peak_bytes(device: torch.device) -> int:
    """Since the process began: tensors on an accelerator, and resident memory on a CPU."""
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
    return torch.get_device_module(device).max_memory_allocated(device)
