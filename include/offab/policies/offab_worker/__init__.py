"""The worker process that runs user models, possibly in an environment without offab.

It is imported as a top-level package there, so it uses relative imports only, and needs nothing but
Python 3.10, NumPy and pandas.
"""


class ModelError(Exception):
    """An invalid model or output. The message gives the user the cause and the remedy."""
