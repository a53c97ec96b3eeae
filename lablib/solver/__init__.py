"""Automatic sharding: a graph of operations, the ways to split each, and a solver that picks among them.

Read in this order: rules, strategies, search, program, execute.
"""
