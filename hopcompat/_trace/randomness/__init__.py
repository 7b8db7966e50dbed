"""Random draws in a body, as pure functions of a carried seed."""
