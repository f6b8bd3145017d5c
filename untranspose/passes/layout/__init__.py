"""The choice of memory orders, and the tidying of Reshapes and Transposes."""
