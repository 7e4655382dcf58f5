"""One module for each framework that needs more than our allocator. See ``docs/frameworks.md``.

Each is imported only when its framework is, so this package imports none of them.
"""
