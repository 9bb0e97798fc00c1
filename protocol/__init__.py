"""What crosses a process boundary. Imports no other part of duoscore, and no torch."""
