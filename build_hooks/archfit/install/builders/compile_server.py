"""Runs the compiles that CMake sends through `child/launcher.py`, using archfit's cache.

Each CUDA source is compiled for the planned targets, whichever GPUs CMake named.
"""

import contextlib
import json
import os
import re
import shutil
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from archfit.compiling.commands import Kind, cmake_step
from archfit.compiling.diagnostics import ran_out_of_memory
from archfit.compiling.runner import Runner, open_runner
from archfit.compiling.step import Outcome, Step
from archfit.compiling.verify.toolchain_check import check_toolchain
from archfit.compiling.view import OUTSIDE, in_view
from archfit.config.flags import with_header_paths, without_threads
from archfit.gpu.targets import Target, join, normalize_targets
from archfit.install.builders.command_lines import CompileCommand, read_command
from archfit.install.builders.gencode import select_codes, split_codes
from archfit.install.child import launcher
from archfit.planning.plan import Plan
from archfit.store.entries import PackageFolder
from archfit.store.objects import SharedObjects
from archfit.support.console import Progress, progress, say, say_slowest_sources
from archfit.support.errors import ArchfitError
from archfit.support.processes import Lifeline

_KINDS: dict[str, Kind] = {"C": "c", "CXX": "c++", "CUDA": "cuda"}
_TRY_COMPILE_FOLDER = re.compile(r"/CMakeFiles/(CMakeTmp|CMakeScratch)\b")
_NOT_FOR_THE_CACHE = re.compile(r"(c|c\+\+)-header|-fmodule.*|-ptx|--ptx|-cubin|-fatbin|-optix-ir")
# CMake links relocatable device code itself, for the GPUs that it named, so those flags must stay.
_RELOCATABLE = re.compile(r"--?(rdc|relocatable-device-code)(=true)?|-dlto|.*\blto_\d.*")


class CompileServer:
    def __init__(self, runner: Runner, folders: Mapping[str, Path], report: Progress) -> None:
        """`folders` have new paths in each build, so compilers see them under their keys."""
        self.runner, self._plan, self._report = runner, runner.plan, report
        self.failure: ArchfitError | None = None
        self.repairs: set[str] = set()
        self.sources = self.reused = 0
        self.seconds: dict[str, float] = {}  # by each source's label
        self._has_tried_nvcc, self._added = False, set[Target]()
        self._jobs = self._plan.jobs_for_unknown_sources
        self._slots, self._retry_lock = threading.Semaphore(self._jobs), threading.Lock()
        self._lock, self._folders = threading.Lock(), dict[Path, str]()
        for name, folder in folders.items():
            self._name_folder(folder, name)

    def _name_folder(self, folder: Path, name: str = "") -> None:
        """Gives the folder a fixed name in the view, the tree of links where compilers run."""
        with self._lock:
            if folder not in self._folders:
                self._folders[folder] = f"{OUTSIDE}-{name or f'cmake{len(self._folders)}'}"
                self.runner.view.add(self._folders[folder], folder)

    def _in_view(self, path: Path) -> str:
        """Returns the path's name in the view, or the path itself if it has none."""
        names = dict(self._folders)
        for spelling in (path, Path(os.path.realpath(path))):
            if (name := in_view(self._plan, spelling)) != str(spelling):
                return name
            if holder := next(
                (folder for folder in (spelling, *spelling.parents) if folder in names), None
            ):
                return str(names[holder] / spelling.relative_to(holder))
        return str(path)

    def _for_targets(self, flags: list[str]) -> list[str]:
        """Returns nvcc's flags, with the architectures narrowed to the planned targets."""
        if self._plan.toolkit is None:
            raise ArchfitError(
                "it compiles CUDA sources, but this build has no CUDA",
                "name a target, as in --archs 9.0",
            )
        with self._lock:
            if not self._has_tried_nvcc:
                check_toolchain(self.runner)
                self._has_tried_nvcc = True
        if any(map(_RELOCATABLE.fullmatch, flags)):
            return flags
        offered, others = split_codes(without_threads(flags))
        selection = select_codes(offered, self._plan.targets, self._plan.toolkit.capabilities)
        if added := normalize_targets(set(selection.added) - self._added):
            self._added.update(added)
            say(f"CMake names no code for {join(added)} in some sources; building them for it")
        return [*others, *(code.flag for code in selection.codes)]

    def _step(self, kind: Kind, command: CompileCommand, folder: Path) -> Step:
        if top := next(
            (f for f in (folder, *folder.parents) if (f / "CMakeCache.txt").exists()), None
        ):
            self._name_folder(top)
        flags = with_header_paths(command.flags, lambda path: self._in_view(folder / path))
        flags = self._for_targets(flags) if kind == "cuda" else flags
        program, *others = command.tool
        words = [self._in_view(Path(program)) if kind == "cuda" else program, *others, *flags]
        source, output = (self._in_view(folder / name) for name in (command.source, command.output))
        step = cmake_step(self._plan, kind, words, source, output, self.runner.hides_source_path)
        return replace(
            step, label=source.partition("/")[2] if source.startswith(OUTSIDE) else source
        )

    @contextlib.contextmanager
    def _shown_running(self, step: Step) -> Iterator[None]:
        batch, own = self._report.batch, (step.label, time.monotonic())
        with self._lock:
            batch.running += (own,)
        try:
            yield
        finally:
            with self._lock:
                batch.running = tuple(each for each in batch.running if each is not own)
                self.seconds[step.label] = time.monotonic() - own[1]

    def _perform(self, step: Step, environ: Mapping[str, str]) -> Outcome:
        """Runs one compile in a free slot. If it runs out of memory, it is repeated alone."""
        with self.runner.context(environ) as own:
            context = replace(own, lifeline=self._lifeline)
            with self._slots, self._shown_running(step):
                outcome = self.runner.perform_repairing(context, step)
            if outcome.status and self._jobs > 1 and ran_out_of_memory(outcome):
                say(f"{step.label} was killed for memory; trying again alone")
                with self._retry_lock, contextlib.ExitStack() as held:
                    for _ in range(self._jobs):
                        held.enter_context(self._slots)
                    outcome = self.runner.perform_repairing(context, step)
        with self._lock:
            return self.runner.record(outcome)

    def _compile(
        self, language: str, command: list[str], folder: str, environ: dict[str, str]
    ) -> dict[str, Any] | None:
        """Compiles one command for the launcher, and returns its exit status and output.

        Returns None if the launcher must run the command unchanged.
        """
        parts = read_command(command, Path(folder))
        is_trial = _TRY_COMPILE_FOLDER.search(folder)
        if not parts or is_trial or any(map(_NOT_FOR_THE_CACHE.fullmatch, parts.flags)):
            return None
        outcome = self._perform(self._step(_KINDS[language], parts, Path(folder)), environ)
        if outcome.status:
            raise self.runner.failure(outcome)
        with self._lock:
            self.sources, self.reused = self.sources + 1, self.reused + outcome.reused
            self.repairs.update(outcome.step.repairs)
            if outcome.reused:
                self.seconds.pop(outcome.step.label, None)
            self._report(None if outcome.reused else outcome.step.label)
        shutil.copy(self.runner.real_path(outcome.step.output), Path(folder, parts.output))
        if parts.dependency_file:
            # The stamp is deleted after this run, so a later build calls the launcher again and
            # archfit's cache decides what is stale.
            target, stamp = (str(p).replace(" ", "\\ ") for p in (parts.output, self._stamp))
            Path(folder, parts.dependency_file).write_text(f"{target}: {stamp}\n")
        return {"status": 0, "printed": outcome.printed}

    def _answer(self, question: bytes) -> bytes:
        try:
            answer = self._compile(**json.loads(question))
        except (ArchfitError, OSError) as error:
            known = error if isinstance(error, ArchfitError) else ArchfitError(str(error))
            self.failure, answer = self.failure or known, {"status": 1, "printed": f"{error}\n"}
        return json.dumps(answer).encode()

    @contextlib.contextmanager
    def serving(self, private: Path) -> Iterator[dict[str, str]]:
        """Listens on a socket, and yields the variables that make CMake send its compiles there.

        The socket is made in `private`, a folder that only this user may enter.
        """
        answer = self._answer

        class Handler(socketserver.StreamRequestHandler):
            def handle(self) -> None:
                with contextlib.suppress(BrokenPipeError):  # CMake has given up
                    self.wfile.write(answer(self.rfile.readline()))

        self.failure, self._stamp = None, private / "stamp"
        self._stamp.touch()
        with contextlib.ExitStack() as stack:
            stack.callback(self._stamp.unlink)
            descriptor = os.open(private, os.O_PATH)
            stack.callback(os.close, descriptor)
            address = f"/proc/{os.getpid()}/fd/{descriptor}/socket"  # a socket's path must be short
            self._lifeline = stack.enter_context(Lifeline())
            server = stack.enter_context(socketserver.ThreadingUnixStreamServer(address, Handler))
            server.socket.listen(socket.SOMAXCONN)
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            stack.callback(server.shutdown)
            stack.callback(self._lifeline.cut)
            command = f"{sys.executable};-IS;{launcher.__file__}"
            yield {
                launcher.ADDRESS: address,
                **{f"CMAKE_{name}_COMPILER_LAUNCHER": f"{command};{name}" for name in _KINDS},
            }


@contextlib.contextmanager
def open_compile_server(
    plan: Plan, release: str, folders: Mapping[str, Path]
) -> Iterator[CompileServer]:
    """Yields a server for one package, whose objects are shared through the store, if any."""
    name = plan.project.name
    with contextlib.ExitStack() as stack:
        runner, shared = stack.enter_context(open_runner(plan, needs_headers=False)), None
        if store := plan.settings.wheel_store:
            shared = SharedObjects(plan, PackageFolder(store, name), release)
            stack.callback(shared.close)
            shared.take(runner.cache)
        with progress("compiled", None) as report:
            yield (server := CompileServer(runner, folders, report))
        if server.sources:
            say(f"{name}: {server.reused} of {server.sources} objects came from the cache")
            say_slowest_sources(server.seconds)
            if shared:
                shared.add(runner.cache)
