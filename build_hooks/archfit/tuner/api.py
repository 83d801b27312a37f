"""Runs the tuner outside a build, for `archfit.tune()` and `archfit tune`."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from archfit.compiling.runner import open_runner
from archfit.compiling.verify.toolchain_check import check_toolchain
from archfit.config.from_table import key_of
from archfit.config.loading import load_project
from archfit.planning.inputs import Inputs, gather_inputs, to_rewrite_lock
from archfit.planning.planner import make_plan
from archfit.planning.replay import refuse_stale
from archfit.planning.summary import show_plan
from archfit.probes.gpus import Driver
from archfit.support.errors import ArchfitError
from archfit.tuner.lock_review import apply_review
from archfit.tuner.report import Report
from archfit.tuner.session import ExtraCases, tune_plan
from archfit.tuner.slots import local_slots


def tune(
    project: str | Path = ".",
    *,
    cases: ExtraCases | None = None,
    ray: str | None = None,
    **settings: Any,
) -> Report:
    """Measures a project's tunables. No lock is written until `Report.write_lock` is called.

    `cases` maps a tunable's name to extra cases to time. `ray` is the address of a Ray cluster to
    tune on. The other keywords are archfit's settings and the project's options, with `_` for `-`.
    """
    loaded = load_project(Path(project))
    options = loaded.config.options
    given = {name if name in options else key_of(name): value for name, value in settings.items()}
    return tune_project(to_rewrite_lock(gather_inputs(loaded, given, with_lock=False)), ray, cases)


def tune_project(inputs: Inputs, ray: str | None, cases: ExtraCases | None = None) -> Report:
    if not inputs.project.config.tunables and not (inputs.lock and inputs.lock.tuning):
        raise ArchfitError(
            f"{inputs.project.name} declares nothing to tune",
            "add [tool.archfit.tunables], or write a lock without tuning: archfit lock",
        )
    if inputs.settings.tune == "off":
        inputs = replace(inputs, settings=replace(inputs.settings, tune="full"))
    with contextlib.ExitStack() as stack:
        slots = None
        if ray == "":
            raise ArchfitError("--ray is empty", "give the cluster's address, or auto")
        if "local" in (ray, os.environ.get("RAY_ADDRESS") if ray == "auto" else None):
            raise ArchfitError(
                "the address local would start a new Ray cluster, and archfit only joins one",
                "give a running cluster's address, or leave --ray out to tune on this machine",
            )
        if ray:
            from archfit.tuner.ray_slots import cluster_slots

            slots = stack.enter_context(cluster_slots(ray, inputs.project))
            gpus = tuple(slot.gpu for slot in slots if slot.gpu)
            inputs.machine.driver = Driver(gpus, why_no_gpu="the Ray cluster has no GPU")
        plan = make_plan(inputs)
        show_plan(plan)
        runner = stack.enter_context(open_runner(plan))
        check_toolchain(runner)
        slots = stack.enter_context(local_slots(plan)) if slots is None else slots
        apply_review(runner, slots)
        report = tune_plan(runner, slots, cases)
    if not report.tuning:
        refuse_stale(report.still_stale, plan.settings)
    if not report.tuning and not plan.stale:
        raise ArchfitError(
            "nothing could be measured, so there is nothing to lock",
            "tune on a machine with one of the target GPUs, or lock the defaults: archfit lock",
        )
    return report
