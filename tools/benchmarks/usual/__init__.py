"""What a user would write in place of each command. These scripts import nothing of ucl-dist."""
