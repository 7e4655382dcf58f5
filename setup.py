"""Packages csrc/ inside the Python package. It is compiled at first import, not here."""

from setuptools import setup

setup(
    packages=["torch_ipcrc", "torch_ipcrc._window", "torch_ipcrc.kv", "torch_ipcrc.csrc"],
    py_modules=["_torch_ipcrc_entry"],
    package_dir={"torch_ipcrc.csrc": "csrc"},
    package_data={"torch_ipcrc": ["py.typed", "*.pyi"], "torch_ipcrc.csrc": ["**/*.h", "**/*.cpp"]},
    include_package_data=False,
)
