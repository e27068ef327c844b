"""Lets one program serve inputs of several lengths, so that most new lengths need no plan.

A family is a few sets of input shapes, its members, that differ in one length. Its program has the shapes of the
longest, and a shorter member's arrays are padded to those. Padding always repeats the last true entry of its axis. An
operator's rule gives the shapes of its results and keeps that so. A model with a step that has no rule is not padded.
"""
