"""Networks as data: named layers, their settings and their inputs."""
