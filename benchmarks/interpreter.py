"""Running Triton's kernels without a GPU, for the smoke test and the kernels' tests."""

import os
from dataclasses import replace
from functools import cache


def switch_on():
    """Triton reads this when a kernel is defined, so it must come before any is imported."""
    os.environ["TRITON_INTERPRET"] = "1"


@cache
def mend():
    import triton
    from triton.runtime import interpreter

    # These checks take much of the interpreter's time, and outside debugging they report nothing.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    # So does preparing the language anew for every function that a kernel calls. Once a launch is enough.
    function, prepared = interpreter.InterpretedFunction, set()
    launch, call = function.run, function.__call__

    def run(self, *args, **options):
        prepared.clear()
        return launch(self, *args, **options)

    def called(self, *args, **options):
        if self.fn.__module__ in prepared:
            return self.rewrite()(*args, **options)
        prepared.add(self.fn.__module__)
        return call(self, *args, **options)

    function.run, function.__call__ = run, called
    # Triton 3.6 turns a loop bound into an int in a way that NumPy 2.4 no longer allows.
    if triton.__version__.startswith("3.6"):
        patch = interpreter._patch_lang_tensor

        def mended(tensor, scope):
            patch(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        interpreter._patch_lang_tensor = mended
