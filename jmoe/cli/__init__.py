"""The `jmoe` command: options and printing.

Help, the version and usage errors do not wait for JAX. So each function here imports what it needs
from the rest of jmoe when it is called.
"""
