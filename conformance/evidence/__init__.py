"""What results show: the classes of work to disable, the rows of the matrix, and how long a pass holds."""
