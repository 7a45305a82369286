"""What each of the supervisor's children runs."""
