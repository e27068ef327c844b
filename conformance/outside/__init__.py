"""Test suites that other projects wrote, run from their installed packages."""
