"""Running the code on a page of the manual."""

import re


def run_python_blocks(page):
    """Run a page's Python blocks in order, so that each sees the names of those above it."""
    text, namespace = page.read_text(encoding="utf-8"), {}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(block, str(page), "exec"), namespace)
