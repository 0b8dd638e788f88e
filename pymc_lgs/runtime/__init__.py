"""Arrays, memory, threads and compilation: what the numerical code asks of the machine."""
