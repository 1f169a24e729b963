"""Check a job's machines before a long run: the driver, bf16, flash-attn, CUDA_HOME, free disk and one all-reduce."""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Literal, NamedTuple

if not __package__:  # run by path: import the package, and keep its modules from hiding others
    sys.path[0] = str(Path(__file__).resolve().parents[1])
if __name__ == "__main__":  # before the imports, which take seconds
    from open_r1_video.cli import answer_help

    sys.argv[1:] = answer_help(Path(__file__).stem, sys.argv[1:])

import torch
import torch.distributed as dist

from open_r1_video import cli
from open_r1_video.errors import UserError, one_line
from open_r1_video.models import devices
from open_r1_video.models.loading import default_device, supports_bf16
from open_r1_video.runs.files import nearest_existing
from open_r1_video.settings.fields import setting

_INSTALL_FLASH = "with nvcc on the PATH, run .venv/bin/pip install flash-attn --no-build-isolation"


class Finding(NamedTuple):
    level: Literal["ok", "warn", "FAIL"]
    check: str
    detail: str


@dataclass
class PreflightConfig:
    output_dir: str = setting("output", "Where the run will write.")
    min_free_gb: float = setting(0, "Fail with less free disk than this.")
    timeout: int = setting(120, "Seconds to wait for the other ranks.")


def main(argv: Sequence[str] | None = None) -> None:
    args = PreflightConfig(**cli.parse_settings(PreflightConfig, argv, __doc__))
    device = default_device()
    if device.type != "cpu":
        torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)))
    findings = [*check_gpu(device), check_cuda_home(device), check_disk(Path(args.output_dir), args.min_free_gb)]
    # Shown first, so that they are not lost if the network hangs.
    show(findings)
    findings.append(check_all_reduce(device, args.timeout))
    show(findings[-1:])
    if failed := [finding.check for finding in findings if finding.level == "FAIL"]:
        raise UserError(f"these checks failed on {socket.gethostname()}: {', '.join(failed)}")


def show(findings: list[Finding]) -> None:
    """Each node's first rank speaks for it. The others report only failures."""
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    shown = [each for each in findings if each.level == "FAIL" or os.environ.get("LOCAL_RANK", "0") == "0"]
    print("".join(f"{node}  {level:<4}  {check}: {detail}\n" for level, check, detail in shown), end="", flush=True)


def check_gpu(device: torch.device) -> Iterator[Finding]:
    driver = devices.driver_version()
    if device.type == "cuda":
        build = f"torch {torch.__version__} was built for CUDA {torch.version.cuda}"
        yield Finding("ok", "driver", f"{driver}; {build}; {devices.describe(device)}")
    elif driver or (device.type == "cpu" and devices.gpu_allocation()):
        yield Finding("FAIL", "driver", f"torch sees no GPU: {devices.why_no_gpu(driver)}")
    else:
        yield Finding("warn", "driver", f"no NVIDIA driver answers, so training would run on the {device.type}")
    if supports_bf16(device):
        yield Finding("ok", "bf16", "supported")
    else:
        yield Finding("warn", "bf16", "not in this hardware, so training would run in fp32")
    try:
        import flash_attn

        if device.type != "cpu":
            query = torch.ones(1, 8, 2, 64, dtype=torch.float16, device=device)
            flash_attn.flash_attn_func(query, query, query).sum().item()
        yield Finding("ok", "flash-attn", flash_attn.__version__)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "flash_attn":
            yield Finding("warn", "flash-attn", f"not installed, so sdpa would be used; {_INSTALL_FLASH}")
        else:
            yield Finding("FAIL", "flash-attn", f"broken ({one_line(error)}); uninstall it, then {_INSTALL_FLASH}")


def check_cuda_home(device: torch.device) -> Finding:
    """Never a failure: only optional parts compile anything."""
    nvcc = shutil.which("nvcc")
    home = os.environ.get("CUDA_HOME") or (str(Path(nvcc).parents[1]) if nvcc else "/usr/local/cuda")
    release = _output(f"{home}/bin/nvcc", "--version").partition("release ")[2].partition(",")[0]
    if not release and device.type != "cuda":
        return Finding("ok", "CUDA_HOME", "not needed without a GPU")
    if not release:
        advice = "For those, load your cluster's cuda module, or set CUDA_HOME"
        return Finding("warn", "CUDA_HOME", f"{home} has no bin/nvcc, which flash-attn and offload may need. {advice}")
    if release.partition(".")[0] != str(torch.version.cuda).partition(".")[0]:
        detail = f"{home} is CUDA {release} and torch's is {torch.version.cuda}, so offload and flash-attn cannot build"
        return Finding("warn", "CUDA_HOME", detail)
    return Finding("ok", "CUDA_HOME", f"{home}, CUDA {release}")


def check_disk(folder: Path, min_free_gb: float) -> Finding:
    existing = nearest_existing(folder)
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return Finding("FAIL", "disk", f"{existing} is not a folder that you can write to")
    free = shutil.disk_usage(existing).free / 1e9
    detail = f"{free:.0f} GB free for {folder}"
    if free < min_free_gb:
        return Finding("FAIL", "disk", f"{detail}, below --min_free_gb {min_free_gb:g}")
    if not min_free_gb and free < 450:
        return Finding("warn", "disk", f"{detail}; three checkpoints of a fully trained 8B need about 450 GB")
    return Finding("ok", "disk", detail)


def check_all_reduce(device: torch.device, timeout: int) -> Finding:
    if "RANK" not in os.environ:
        return Finding("warn", "all-reduce", "not tried without a launcher: use scripts/preflight.sh")
    try:
        dist.init_process_group(dist.get_default_backend_for_device(device), timeout=timedelta(seconds=timeout))
        ranks, values = dist.get_world_size(), torch.full((2**22,), dist.get_rank() + 1.0, device=device)
        dist.all_reduce(values)
        right = bool((values == ranks * (ranks + 1) / 2).all())
        dist.destroy_process_group()
    except RuntimeError as error:
        advice = "NCCL_DEBUG=INFO shows more, and NCCL_SOCKET_IFNAME chooses the network"
        return Finding("FAIL", "all-reduce", f"{one_line(error)}; {advice}")
    return Finding(
        "ok" if right else "FAIL", "all-reduce", f"the sum over {ranks} ranks is {'right' if right else 'wrong'}"
    )


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""


if __name__ == "__main__":
    cli.run(main)
