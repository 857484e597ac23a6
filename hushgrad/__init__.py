"""The ``hushgrad`` command. The libraries under it are ``dpsgd`` and ``accountants``."""

__version__ = "0.2.0.dev0"
