"""What an objective is given, and the sums of the losses over a step."""
