"""Install `templates/` as `nscommon/templates/`, which pyproject.toml alone cannot express."""

from setuptools import find_namespace_packages, setup

packages = find_namespace_packages(
    include=["nscommon*", "ncuan*", "nsysan*"], exclude=["*.__pycache__"]
)
setup(packages=[*packages, "nscommon.templates"], package_dir={"nscommon.templates": "templates"})
