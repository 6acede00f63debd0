"""What each method is, and the policies that change precision during a run."""
