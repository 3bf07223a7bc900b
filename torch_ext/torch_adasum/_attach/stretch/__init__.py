"""Has an optimizer take several steps' worth in one."""
