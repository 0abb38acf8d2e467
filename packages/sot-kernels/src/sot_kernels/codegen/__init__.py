"""From scheduled loops to machine code, through LLVM."""
