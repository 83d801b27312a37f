"""Lists, runs and identifies the commands that `nvcc --dryrun` prints for one source."""

import os
import re
import shlex
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from string import Template

from archfit.compiling.cache.context import CannotKeyError, Context
from archfit.compiling.cache.identity import Identity, split_command
from archfit.compiling.cache.preprocessed import Preprocessed, depfile_flags, take_depfile
from archfit.compiling.step import Step
from archfit.config.flags import without_threads
from archfit.support.processes import ProcessResult

Command = tuple[str, list[str]]  # as a shell line, and as words

_REDIRECTION = re.compile(r" > \S+_stdout 2>\S+_stderr$")  # --threads adds this
# The module id keeps a source's private symbols apart from those of other sources. The command with
# this option writes it to a file, which other commands read.
_WRITES_MODULE_ID = "--gen_module_id_file"
_MODULE_ID_FILE = "--module_id_file_name"
_SOURCE_PATH = "--orig_src_path_name"
# nvcc's generated host code includes these after the preprocessing that the key covers.
_LATE_HEADERS = ("fatbinary_section.h", "crt/host_runtime.h")


def _reads_module_id(words: list[str]) -> bool:
    return _MODULE_ID_FILE in words and _WRITES_MODULE_ID not in words


def _module_id_file(words: list[str]) -> str:
    return words[words.index(_MODULE_ID_FILE) + 1]


def _with_own_module_id(command: Command, suffix: str) -> Command:
    """Returns the command changed to generate the module id itself, in a file with `suffix`."""
    line, words = command
    name = _module_id_file(words)
    own = f'{_WRITES_MODULE_ID} {_MODULE_ID_FILE} "{name}{suffix}"'
    line = line.replace(f'{_MODULE_ID_FILE} "{name}"', own)
    return line, split_command(line)


def _rounds_of(commands: list[Command]) -> Iterable[list[Command]]:
    """Groups the commands by program, and orders the groups by each one's last command."""
    by_program: dict[object, list[Command]] = {}
    for line, words in commands:
        program = words[0], _WRITES_MODULE_ID in words
        by_program[program] = [*by_program.pop(program, []), (line, words)]
    return by_program.values()


@dataclass(frozen=True)
class Stages:
    """The commands that nvcc runs for one source, and their environment variables."""

    variables: dict[str, str]
    commands: list[Command]
    threads: int  # how many commands may run at once

    @property
    def preprocessing(self) -> list[Command]:
        """The preprocessor commands, for the host and each target. Each ends with its output."""
        return [(line, words) for line, words in self.commands if "-E" in words]

    @property
    def compiling(self) -> list[Command]:
        return [(line, words) for line, words in self.commands if "-E" not in words]

    @property
    def preprocessed_files(self) -> list[str]:
        return [words[-1] for _, words in self.preprocessing]

    def preprocess(self, context: Context, *flags: str) -> ProcessResult:
        """Runs the preprocessor commands with extra flags, and has each write a dependency file."""
        commands = []
        for line, words in self.preprocessing:
            more = shlex.join([*flags, *depfile_flags(f"{words[-1]}.d")])
            commands.append((line.replace(" -E ", f" -E {more} ", 1), words))
        return self.run(context, commands)

    def run(self, context: Context, commands: list[Command]) -> ProcessResult:
        """Runs the commands up to the first failure, each program in parallel for all targets."""
        return self._run_rounds(context, _rounds_of(commands))

    def compile(self, context: Context, commands: list[Command]) -> ProcessResult:
        """Runs the commands, with the host's and the targets' front ends in parallel if possible.

        The front ends share only the module id, which normally one writes while the others wait.
        Given a thread each, they all generate it, and only those that got a different id run again.
        """
        readers = [command for command in commands if _reads_module_id(command[1])]
        writers = [command for command in commands if _WRITES_MODULE_ID in command[1]]
        if self.threads <= len(readers) or len(writers) != 1:
            return self.run(context, commands)
        own = [_with_own_module_id(command, f".{n}") for n, command in enumerate(readers)]
        if (first := self._run_rounds(context, [[*writers, *own]])).status:
            return first
        names = [
            Path(context.view.path(_module_id_file(w))).read_bytes() for _, w in (*writers, *own)
        ]
        done = [c for c, name in zip((*writers, *readers), names, strict=True) if name == names[0]]
        rest = self.run(context, [command for command in commands if command not in done])
        return replace(rest, stderr=first.stderr + rest.stderr)

    def _run_rounds(self, context: Context, rounds: Iterable[list[Command]]) -> ProcessResult:
        def run(command: Command) -> ProcessResult:
            return context.run(["/bin/sh", "-c", command[0]], self.variables)

        printed, status = "", 0
        with ThreadPoolExecutor(self.threads) as pool:
            for commands in rounds:
                for done in pool.map(run, commands):
                    printed, status = printed + done.stdout + done.stderr, status or done.status
                if status:
                    break
        return ProcessResult(stderr=printed, status=status)

    def take_depfiles(self, context: Context) -> set[str]:
        """Reads and deletes the dependency files, and returns the files that they list."""
        return {
            file for name in self.preprocessed_files for file in take_depfile(context, f"{name}.d")
        }

    def take_preprocessed(self, context: Context) -> Preprocessed:
        """Reads and deletes the preprocessed files, so that a later call cannot read stale ones."""
        names = self.preprocessed_files
        text = Preprocessed(context, names)
        for name in names:
            os.unlink(context.view.path(name))
        return text


def stages_of(context: Context, step: Step) -> Stages:
    # With --threads, CUDA 12's dry run fails. The commands are the same without.
    answer = context.run([*without_threads(step.command), "--dryrun"])
    variables, commands = {}, []
    for line in re.findall(r"^#\$ (.*)", answer.stderr, re.M):
        if assignment := re.fullmatch(r"(\w+)=(.*)", line):
            variables[assignment[1]] = assignment[2]
        elif not line.startswith(("rm ", "--")):  # nvcc does these itself
            line = _REDIRECTION.sub("", line)
            commands.append((line, split_command(line)))
    stages = Stages(variables, commands, step.threads)
    if answer.status or not stages.preprocessing:
        raise CannotKeyError("nvcc --dryrun does not say what it would run")
    return stages


def identify(context: Context, step: Step, stages: Stages) -> Identity:
    """Returns the identity of nvcc and of every command that it runs for the step."""
    if sum(flag in ("-keep", "--keep") for flag in step.flags) > 1:  # one is archfit's own
        raise CannotKeyError("--keep asks for more files than the object")
    identity, variables = Identity(context), stages.variables
    identity.add_program(step.tool[0], variables)
    identity.add_words(step.command[1:], ignoring=[step.output])
    for _, (program, *words) in stages.commands:
        identity.add_program(Template(program).safe_substitute(variables), variables)
        if _SOURCE_PATH in words and any(word.startswith(f"{_SOURCE_PATH}=") for word in words):
            # Drop the source's real path, which the later option overrides.
            del words[words.index(_SOURCE_PATH) + 1]
        identity.add_words(words, ignoring=[step.output])
        # This is the host compiler. Its input is generated later, so /dev/null replaces it.
        if "-c" in words:
            identity.add_driver([program], [*words[:-3], os.devnull])
    folders = [word[2:] for word in split_command(variables.get("INCLUDES", ""))]
    identity.add_words([f"{folder}/{name}" for folder in folders for name in _LATE_HEADERS])
    identity.add_words([f"{variables.get('NVVMIR_LIBRARY_DIR')}/libdevice.10.bc"])
    return identity
