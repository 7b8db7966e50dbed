"""What a trace notes about autograd, so that derivatives follow the user's code and not the pure graph."""
