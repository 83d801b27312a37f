"""The time limit on a child that archfit answers."""

import subprocess
import sys

import pytest

from archfit.install.channel import Channel, TimeLimit
from support.shell import PLUGIN

ASKS_AND_SLEEPS = """
import runpy, sys, time
channel = runpy.run_path(sys.argv[1])
channel["connect"](int(sys.argv[2]))
for _ in range(25):
    channel["ask"](sys.argv[3])
    time.sleep(0.1)
"""


@pytest.mark.parametrize(("topic", "status"), [("next", 0), ("other", None)])
def test_each_run_of_a_script_has_the_whole_time_limit(topic, status):
    with Channel() as channel:
        arguments = [PLUGIN / "archfit/install/child/channel.py", str(channel.descriptor), topic]
        command = [sys.executable, "-Sc", ASKS_AND_SLEEPS, *arguments]
        with subprocess.Popen(command, pass_fds=[channel.descriptor]) as child:
            result = channel.serve(child, {topic: lambda: None}, TimeLimit(2, restarted_by="next"))
            child.kill()
    assert result == status
