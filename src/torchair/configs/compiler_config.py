"""Settings for Ascend's graph compiler."""


class _Settings:
    """Stores whatever is assigned, at any depth: `config.debug.graph_dump.type = "py"`."""

    def __getattr__(self, name: str) -> "_Settings":
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(self, name, group := _Settings())
        return group


class CompilerConfig(_Settings):
    """No setting has an effect."""

    mode = "max-autotune"
