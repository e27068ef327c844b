"""Tiny whole models."""
