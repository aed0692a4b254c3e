"""Warp's jets: structs of a value and its derivatives. Forward mode carries those through any built-in."""
