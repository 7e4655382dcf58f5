"""Every use of a private name of PyTorch or of the standard library. See ``docs/versions.md``.

Each use has a ``Check`` beside it. A module here touches no private name as it is imported, and
none needs the compiled library, so that the checks can run on any torch and before the compile.
"""
