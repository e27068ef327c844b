"""The suite that tests what devices declare, and the reports made from its results."""
