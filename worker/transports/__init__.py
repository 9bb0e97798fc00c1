"""The ways in which lines reach the service. None of them imports torch."""
