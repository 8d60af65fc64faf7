"""The generated messages and stub of the tenside.v1 API. See scripts/generate-python-stubs."""
