"""Turns a training checkpoint of NVIDIA recsys-examples into a model folder.

The command reckv-import is the way in; these modules are not an API.
"""
