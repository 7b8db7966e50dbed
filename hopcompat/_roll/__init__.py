"""`roll`: Python loops -> operators. `convert/` rewrites a function's source, which then calls `runtime.py`."""
