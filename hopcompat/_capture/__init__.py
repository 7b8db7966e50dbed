"""From the user's functions to pure graphs and the state that they touch."""
