"""From the columns, messages and images of a row to a typed row."""
