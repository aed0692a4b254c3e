"""Kernels and Python functions seen as pure functions of arrays, which is what an operator of any framework has to be.

A framework asks a `Function` to plan a `Call`, and from there on holds only an `Operation`: plain data that says
what to compute from a flat list of operands. Its derivatives and its batched forms are operations too, so each
framework needs one rule for each transformation, and none for any combination of them.
"""
