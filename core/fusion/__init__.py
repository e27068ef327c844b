"""The rewrite rules that every device shares."""
