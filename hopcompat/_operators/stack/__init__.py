"""A stack of layers as a few loops. Layers are compared by what they do, so each loop is made of traces.

trips  ->  listing  ->  group  ->  lifting  ->  one program, which ends in `effects`
"""
