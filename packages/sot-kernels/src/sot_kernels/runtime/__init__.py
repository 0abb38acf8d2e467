"""What compiled programs need in a process: the loader, memory and threads."""
