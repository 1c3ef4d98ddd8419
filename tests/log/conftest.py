from tests.log.fixtures import expected_log, log  # noqa: F401
