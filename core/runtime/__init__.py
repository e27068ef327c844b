"""Binds plans to memory and runs them."""
