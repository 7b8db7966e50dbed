"""The public operators: each checks its arguments, then runs plain Python or hands a `Call` to the lowering."""
