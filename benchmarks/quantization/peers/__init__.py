"""The peers' scripts. They run in an environment of their own, with the packages of requirements.txt."""
