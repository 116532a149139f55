"""Two layers as they were written for PyPTO 0.1.1, each with a twin in today's spelling."""
