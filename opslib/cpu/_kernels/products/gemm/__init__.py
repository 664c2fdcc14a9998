"""The tiled kernel that most products take."""
