"""The fourth phase: the choice of memory orders, then the tidying of view chains. It ends because the cost falls."""
