"""Packages csrc/ inside the Python package. It is compiled at first import, not here."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["torch_ipcrc", "torch_ipcrc.*"]), "torch_ipcrc.csrc"],
    py_modules=["_torch_ipcrc_entry"],
    package_dir={"torch_ipcrc.csrc": "csrc"},
    package_data={"torch_ipcrc": ["py.typed", "*.pyi"], "torch_ipcrc.csrc": ["**/*.h", "**/*.cpp"]},
    include_package_data=False,
)
