"""Facts about operators. Every set of operator names stands here; `traits` has the families that the rest build on."""
