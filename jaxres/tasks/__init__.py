"""What is learned from the images. Each task is one file, and `choosing` picks one."""
