"""The waist of the library: pure graphs, the two records that hold them, and how to make and change them."""
