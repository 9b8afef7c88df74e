"""Networks and their export, in plain torch."""
