"""The ``hushgrad`` command. The libraries under it are ``dpsgd`` and ``accountants``."""

__version__ = "0.1.0"
