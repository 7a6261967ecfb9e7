"""From IR to machine code, through LLVM IR as text. No other package imports llvmlite."""
