"""What a run is: its parts by name, its config, its identity and its folder."""
