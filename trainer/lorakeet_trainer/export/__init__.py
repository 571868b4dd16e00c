"""This package turns a finished run into what a server loads.

A format makes a `Bundle` of files in the run's folder, and a target copies a bundle to where it is served from.
"""
