"""The intermediate representations. Private: see docs/architecture.md."""
