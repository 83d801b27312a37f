"""Selects, by path prefix, the headers that may be pruned."""

from archfit.compiling.step import Pruning
from archfit.compiling.view import in_view
from archfit.planning.plan import Plan

# Subfolders are listed because conda and Debian put other libraries in torch's include folder.
_TORCH_FOLDERS = ("ATen", "c10", "caffe2", "torch", "pybind11")
# nvcc relies on the toolkit's other headers, so they stay whole.
_CUDA_PREFIXES = ("cccl/", "cub/", "cuda/", "thrust/", "cuda.h", "cuda_bf", "cuda_fp")
_CUDA_LIBRARY_PREFIXES = ("cublas", "cudnn", "cusolver", "cusparse")


def pruning_for(plan: Plan, kind: str) -> Pruning | None:
    """Returns what may be pruned from a source of this kind, or None if nothing may."""
    torch, host = plan.torch, plan.cuda_host_compiler if kind == "cuda" else plan.compiler
    if kind == "c" or not (torch and torch.root and plan.has_lean_headers(kind == "cuda")):
        return None
    includes = filter(None, (torch.shared_include, torch.root / "include"))
    toolkit = plan.toolkit.include_dirs[:1] if plan.toolkit else ()
    cuda_folders = [in_view(plan, folder) for folder in (*toolkit, *torch.nvidia_include_dirs)]
    return Pruning(
        host.command,
        tuple(f"{in_view(plan, folder / name)}/" for folder in includes for name in _TORCH_FOLDERS),
        (
            f"{in_view(plan, plan.tools.python_include)}/",
            *(
                f"{folder}/{name}"
                for folder in cuda_folders
                for name in _CUDA_PREFIXES + _CUDA_LIBRARY_PREFIXES
            ),
        ),
        tuple(f"{in_view(plan, folder)}/" for folder in toolkit),
    )
