"""What wherry needs from the operating system: files, memory, cores and logs."""
