"""The Python client of Tenside."""
