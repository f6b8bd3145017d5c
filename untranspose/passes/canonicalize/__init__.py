"""One spelling for each computation: folding, inlining and removing no-ops."""
