"""Making a process group's backend, and finding it again."""
