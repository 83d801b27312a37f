"""Reads the README's snippets, so that the tests run them as they are written."""

import re

from support.shell import REPOSITORY


def snippets(heading, language):
    """Returns the code blocks in one language between a heading and the next."""
    page = (REPOSITORY / "README.md").read_text()
    _, found, rest = page.partition(f"# {heading}\n")
    blocks = re.findall(rf"^```{language}\n(.*?)^```", rest.partition("\n## ")[0], re.S | re.M)
    assert found and blocks, f"the README has no {language} snippet under {heading!r}"
    return blocks
