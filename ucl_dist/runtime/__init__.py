"""What any program needs: errors, seeds, files, locks, the console and processes."""
