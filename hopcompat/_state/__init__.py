"""How the front end sees the user's Python objects: whose they are, how they are reached, and what a trace does."""
