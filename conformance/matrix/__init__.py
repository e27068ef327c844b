"""The report of what each device was seen to do."""
