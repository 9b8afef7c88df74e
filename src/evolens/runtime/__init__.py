"""What runs on the line: reading, deciding and serving, without torch."""
