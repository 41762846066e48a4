"""The manual's examples, so that tests run what readers copy."""

import re

from harness import REPOSITORY


def example(page, text):
    """The one block of code on a page of docs/ that holds this text."""
    blocks = re.findall(r"```\w+\n(.*?)```", (REPOSITORY / "docs" / page).read_text(), re.DOTALL)
    (block,) = (block for block in blocks if text in block)
    return block
