"""The `structops` command."""
