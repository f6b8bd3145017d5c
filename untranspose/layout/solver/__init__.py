"""The choice of layouts: sites, their candidates, the cost, its minimum, and writing the result into the model."""
