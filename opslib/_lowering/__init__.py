"""What backends share: operators become tasks and formulas here, and memory gets planned."""
