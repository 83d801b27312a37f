"""Shows how archfit-ops was built and checks that it works. `ops` sets convert's default."""

import argparse
import json
import sys

import torch

from archfit_ops import __version__
from archfit_ops._self_check import self_check
from archfit_ops.models.op_lists import config_path, default_ops, save_default_ops
from archfit_ops.operators.build import build_info


def _describe() -> None:
    info = build_info()
    tuned = [
        f"{name} on {table['measured_on']}"
        for name, tables in info["tuning"].items()
        for table in tables.values()
        if table["measured_on"]
    ]
    variant = f"CUDA {info['torch']['cuda']}" if info["torch"]["cuda"] else "CPU only"
    tools = [
        f"{name} {info[key]['version']}"
        for key, name in (("toolkit", "nvcc"), ("cutlass", "CUTLASS"))
        if info[key]
    ]
    lines = {
        "version": __version__,
        "targets": f"{', '.join(info['targets']) or 'none'} (from: {info['targets_from']})",
        "kernels": ", ".join(f"{k['family']} for {t}" for t, k in info["kernels"].items())
        or "none",
        "torch": f"{info['torch']['version']} ({variant})",
        "built with": ", ".join([*tools, info["compiler"]]),
        "ops": ", ".join(info["options"]["ops"]),
        "optimized_int": str(info["optimized_int"]),
        "tuned": ", ".join(tuned) or "no",
    }
    for name, value in lines.items():
        print(f"{name:14}{value}")


def _check() -> bool:
    """Runs the self-check on one GPU of each model, or else on the CPU. Returns True on success."""
    gpus = torch.cuda.device_count() if build_info()["cuda"] and torch.cuda.is_available() else 0
    places = {torch.cuda.get_device_name(i): torch.device("cuda", i) for i in reversed(range(gpus))}
    all_passed = True
    for place, device in (places or {"the CPU": torch.device("cpu")}).items():
        for name, passed in self_check(device):
            print(f"self-check on {place}: {name} {'ok' if passed else 'FAILED'}")
            all_passed &= passed
    return all_passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m archfit_ops", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print only the build record, as JSON")
    ops = parser.add_subparsers(dest="command").add_parser(
        "ops", help="show or set convert's default"
    )
    ops.add_argument("names", nargs="*", metavar="OP", help="such as nn.Linear nn.ReLU")
    ops.add_argument("--reset", action="store_true", help="go back to the build's list")
    args = parser.parse_args()
    try:
        if args.command == "ops":
            if args.reset:
                config_path().unlink(missing_ok=True)
            if args.names:
                save_default_ops(args.names)
            print(*default_ops())
        elif args.json:
            print(json.dumps(build_info(), indent=1))
        else:
            _describe()
            return 0 if _check() else 1
    except (ValueError, RuntimeError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
