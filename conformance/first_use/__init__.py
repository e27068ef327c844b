"""Tests the nodes of a user's program that the certificate does not cover, before the program runs."""
