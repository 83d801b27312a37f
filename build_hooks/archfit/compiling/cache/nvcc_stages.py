"""The commands that nvcc runs for one source, as `--dryrun` lists them."""

import os
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from string import Template

from archfit.compiling.cache.context import CannotKeyError, Context
from archfit.compiling.cache.identity import Identity, split_command
from archfit.compiling.cache.preprocessed import Preprocessed, listing_flags, take_listing
from archfit.compiling.step import Step
from archfit.config.flags import without_threads
from archfit.support.processes import Finished

Command = tuple[str, list[str]]  # as a shell line, and as words

_REDIRECTION = re.compile(r" > \S+_stdout 2>\S+_stderr$")  # which --threads adds
_NAMES_THE_MODULE = "--gen_module_id_file"  # the other commands read that file
_SOURCE_PATH = "--orig_src_path_name"
# nvcc's generated host code includes these after the preprocessing that the key covers.
_LATE_HEADERS = ("fatbinary_section.h", "crt/host_runtime.h")


@dataclass(frozen=True)
class Stages:
    variables: dict[str, str]
    commands: list[Command]

    @property
    def preprocessing(self) -> list[Command]:
        """Once for the host, and once for each target. Each ends with its output's name."""
        return [(line, words) for line, words in self.commands if "-E" in words]

    @property
    def compiling(self) -> list[Command]:
        return [(line, words) for line, words in self.commands if "-E" not in words]

    @property
    def preprocessed_files(self) -> list[str]:
        return [words[-1] for _, words in self.preprocessing]

    def preprocess(self, context: Context, *flags: str) -> Finished:
        """Writes what nvcc would, to where it would, and lists the files that each pass read."""
        script = []
        for line, words in self.preprocessing:
            more = shlex.join([*flags, *listing_flags(f"{words[-1]}.d")])
            script.append(line.replace(" -E ", f" -E {more} ", 1))
        return context.run(["/bin/sh", "-ec", "\n".join(script)], self.variables)

    def run(self, context: Context, commands: list[Command], threads: int) -> Finished:
        """Runs some of them up to the first failure, each program for all targets together."""
        by_program: dict[object, list[list[str]]] = {}  # in the order of their last commands
        for line, words in commands:
            program = words[0], _NAMES_THE_MODULE in words
            by_program[program] = [*by_program.pop(program, []), ["/bin/sh", "-c", line]]
        printed, status = "", 0
        with ThreadPoolExecutor(threads) as pool:
            for scripts in by_program.values():
                for done in pool.map(lambda script: context.run(script, self.variables), scripts):
                    printed, status = printed + done.stdout + done.stderr, status or done.status
                if status:
                    break
        return Finished(stderr=printed, status=status)

    def take_listings(self, context: Context) -> set[str]:
        return {
            file for name in self.preprocessed_files for file in take_listing(context, f"{name}.d")
        }

    def take_preprocessed(self, context: Context) -> Preprocessed:
        """Removes the files, so that a later reading can only find newer ones."""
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
    stages = Stages(variables, commands)
    if answer.status or not stages.preprocessing:
        raise CannotKeyError("nvcc --dryrun does not say what it would run")
    return stages


def identify(context: Context, step: Step, stages: Stages) -> Identity:
    if sum(flag in ("-keep", "--keep") for flag in step.flags) > 1:  # one is archfit's own
        raise CannotKeyError("--keep asks for more files than the object")
    identity, variables = Identity(context), stages.variables
    identity.add_program(step.tool[0], variables)
    identity.add_words(step.command[1:], ignoring=[step.output])
    for _, (program, *words) in stages.commands:
        identity.add_program(Template(program).safe_substitute(variables), variables)
        if _SOURCE_PATH in words and any(word.startswith(f"{_SOURCE_PATH}=") for word in words):
            del words[words.index(_SOURCE_PATH) + 1]  # the real path, which the later one replaces
        identity.add_words(words, ignoring=[step.output])
        if "-c" in words:  # the host compiler, on a generated file that does not exist yet
            identity.add_driver([program], [*words[:-3], os.devnull])
    folders = [word[2:] for word in split_command(variables.get("INCLUDES", ""))]
    identity.add_words([f"{folder}/{name}" for folder in folders for name in _LATE_HEADERS])
    identity.add_words([f"{variables.get('NVVMIR_LIBRARY_DIR')}/libdevice.10.bc"])
    return identity
