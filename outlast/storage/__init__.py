"""What is stored: checkpoints and snapshots, in an S3 bucket or a directory."""
