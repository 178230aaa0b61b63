"""What crosses between the job and the supervisor. Standard library only."""
