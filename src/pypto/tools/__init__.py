"""The `openpto` command, and the tools behind it. `import pypto` loads none of this."""
