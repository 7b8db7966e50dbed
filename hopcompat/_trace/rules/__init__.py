"""Rules for single functions of torch that a trace cannot take as they are."""
