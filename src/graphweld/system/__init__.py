"""What graphweld asks of the operating system: safe files, pages of memory, and state that survives a fork."""
