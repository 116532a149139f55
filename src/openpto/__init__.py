"""The distribution's own package. Importing it refuses an environment that has the originals too.

Their files have the same paths as ours, so the installer has left some of each. This package is
the one that they cannot overwrite, and both `pypto` and `torch_npu` import it first.

PYTEST_DONT_REWRITE, since a tool imports it before the pytest that it runs.
"""

from importlib import metadata as _metadata


def _refuse_originals() -> None:
    found = [name for name in ("pypto", "torch_npu") if any(_metadata.distributions(name=name))]
    if found:
        names = " ".join(found)
        raise ImportError(
            f"OpenPTO provides the modules pypto and torch_npu itself, and cannot share an "
            f"environment with the distribution of that name: {names}\n"
            f"help: use another environment, or run `pip uninstall openpto {names}` and then "
            "install just one of them"
        )


_refuse_originals()
