"""The utilities' algorithms for a GPU: a block takes a stretch of the input, and its warps read that coalesced.

None waits for a block that may not have started, so they cannot hang, and floats round the same way on every run.
"""
