"""After a failure: the pass at fault, the first value that differs, and a small reproducer."""
