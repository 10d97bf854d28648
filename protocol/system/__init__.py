"""What all of genswap's processes ask of the operating system: files, threads, buffers, limits."""
