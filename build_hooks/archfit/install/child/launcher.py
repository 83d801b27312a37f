"""CMake's compiler launcher: `python launcher.py LANGUAGE COMPILER ARGUMENT...`.

It sends the command to the archfit that started the build. If the build folder is used later
without archfit, it runs the command unchanged.
"""

import json
import os
import socket
import sys

ADDRESS = "_ARCHFIT_LAUNCHER"

if __name__ == "__main__":
    language, *command = sys.argv[1:]
    answer = None
    if ADDRESS in os.environ:
        question = {"language": language, "command": command, "environ": dict(os.environ)}
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(os.environ[ADDRESS])
            connection.sendall(json.dumps({**question, "folder": os.getcwd()}).encode() + b"\n")
            answer = json.load(connection.makefile())
    if answer is None:
        os.execvp(command[0], command)
    sys.stderr.buffer.write(os.fsencode(answer["printed"]))
    sys.exit(answer["status"])
