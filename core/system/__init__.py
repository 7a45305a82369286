"""Small services of the operating system: processes, files, cores and memory."""
