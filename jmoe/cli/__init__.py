"""The `jmoe` command."""
