from tests.log.fixtures import log  # noqa: F401
