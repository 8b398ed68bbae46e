"""What a reader of the paper can take on trust, a file to a job. Nothing here imports the files above it."""
