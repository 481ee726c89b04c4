"""Lists the packages, since pyproject.toml cannot combine discovery with a remapped directory."""

import setuptools

setuptools.setup(packages=[*setuptools.find_packages(include=["plml_tf*"]), "plml_tf.configs"])
