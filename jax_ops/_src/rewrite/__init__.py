"""`accelerate`: the only code that reads the caller's program."""
