"""Asks the archfit that started this process. `conversation.py` is the other end."""

import json
import os
import sys
from typing import Any

VARIABLE = "_ARCHFIT_CHANNEL"
_FOLDER = os.environ.get(VARIABLE, "")


def ask(topic: str, **details: object) -> Any:
    sys.stdout.flush()
    with open(os.path.join(_FOLDER, "answers")) as answers:
        with open(os.path.join(_FOLDER, "questions"), "w") as questions:
            questions.write(json.dumps({"topic": topic, **details}, default=os.fspath) + "\n")
        return json.loads(answers.readline())
