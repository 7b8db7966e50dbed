"""The back end of `hopcompat.compile`. Inductor compiles the straight runs of a record, and the control flow is ours.

Inductor's own loops allocate every tensor on every trip, copy a whole carry to write one row, and in its C++ wrapper
give wrong numbers for a loop of no trips (2.13, 2.16). So the surrounding graph sees a record as one opaque call.

    tuning  ->  plan  ->  blocks  ->  interpreter, or native
"""
