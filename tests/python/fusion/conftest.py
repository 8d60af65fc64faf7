from conformance.conftest import quiet_arithmetic, servers  # noqa: F401
