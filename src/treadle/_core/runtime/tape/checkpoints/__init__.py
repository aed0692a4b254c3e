"""`wp.checkpoint`: a stretch of work that a tape does not keep, and runs again for its gradient."""
