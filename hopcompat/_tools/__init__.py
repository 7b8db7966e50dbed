"""Ways to look at a model that has loops: `check` and `explain`."""
