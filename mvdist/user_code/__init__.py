"""Code from outside the package: importing the classes that the user names, and their sources."""
