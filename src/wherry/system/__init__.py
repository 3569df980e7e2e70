"""The operating system's files, memory, cores and logs."""
