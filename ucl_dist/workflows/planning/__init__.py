"""`ucl-dist plan`: what a command will take."""
