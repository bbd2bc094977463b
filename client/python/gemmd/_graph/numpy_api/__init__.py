"""NumPy's ufuncs, functions and indexing, written as the steps of a program.

A function here takes `steps`, a `Program`, and arrays of any kind. It raises `UnsupportedError`
for what the server cannot do, which NumPy then does on downloaded copies.
"""
