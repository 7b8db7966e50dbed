"""One run of a user's function on stand-ins, which records a pure graph and the state that it touches."""
