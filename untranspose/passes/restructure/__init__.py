"""The third phase: exact algebra that does less work. It ends because the cost falls."""
